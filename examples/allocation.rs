//! Which way to spend the bits is best? Builds each strategy at each budget with the same rounding, and prints CSV.
//!
//!     cargo run --release --example allocation -- MODEL FLOORS.gguf SCORED_TEXT TOKENS BPW...
//!
//! All of them share one calibration of TOKENS tokens of the built-in text. FLOORS is another tool's build of MODEL.

use quantloom::alloc::Solver;
use quantloom::{Calibration, Corpus, Head, Method, Metric, Recipe, Runtime, Source, Target, Text, Trial};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, floors, text, tokens, budgets @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: allocation MODEL FLOORS.gguf SCORED_TEXT TOKENS BPW...".into());
    };
    let (runtime, scratch) = (Runtime::default(), tempfile::tempdir()?);
    let (source, folder) = (Source::open(model, &Head::Drop, &runtime)?, scratch.path().join("build"));
    let corpus = Corpus::leading(&source, None, Some(tokens.parse()?), &runtime)?;
    let calibration = Calibration::run(&source, &corpus, &runtime)?;
    let trial = Trial::of_text(&Text::of(&source)?, text.as_ref(), 2, 512)?;
    let strategies = [
        ("raw metric greedy", Metric::Raw, Solver::Greedy, vec![]),
        ("reference floors", Metric::Raw, Solver::Greedy, vec![floors.into()]),
        ("measured sensitivity greedy", Metric::Best, Solver::Greedy, vec![]),
        ("measured sensitivity exact", Metric::Best, Solver::Exact, vec![]),
    ];

    println!("budget,strategy,bpw,predicted_kl,kl,top1");
    for budget in budgets {
        for (name, metric, solver, floors_from) in strategies.clone() {
            let target = Target::BitsPerWeight(budget.parse()?);
            let recipe = Recipe { metric, solver, floors_from, method: Some(Method::Fit), ..Recipe::new(target) };
            let plan = match quantloom::convert_calibrated(&source, &recipe, &calibration, &folder, true, &runtime) {
                Ok(built) => built.plan,
                // Floors can take more than a small budget.
                Err(cause @ quantloom::Error::Refused(_)) => {
                    eprintln!("{name} at {budget}: {cause}");
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            let build = [Source::open(&folder, &Head::Drop, &runtime)?];
            let found = quantloom::score(&source, &build, &trial, &Default::default(), &runtime)?.candidates.remove(0);
            let predicted = plan.predicted_kl.map_or(String::new(), |kl| format!("{kl:.5}"));
            println!("{budget},{name},{:.3},{predicted},{:.5},{:.4}", plan.bpw, found.summary.kl, found.summary.top1);
        }
    }
    Ok(())
}
