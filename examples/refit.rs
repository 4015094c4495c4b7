//! Does the classic refit help? Builds a baseline, its refit and two larger controls, selects by calibration KL, and
//! gates on the heldout cases of each language.
//!
//!     cargo run --release --example refit -- fixtures/kolibri/hf builtin OUTPUT_FOLDER
//!
//! The second argument is a suite. The folder receives the four builds and the score receipt.

use std::path::Path;

use quantloom::affine::{Fit, Format};
use quantloom::metrics::Gates;
use quantloom::{Head, Method, Receipt, Recipe, Runtime, ScoreOptions, Source, Target, Text, Trial};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, suite, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: refit MODEL SUITE OUTPUT_FOLDER".into());
    };
    let (runtime, suite, folder) = (Runtime::default(), Path::new(suite), Path::new(folder));
    let source = Source::open(model, &Head::Drop, &runtime)?;
    let mut builds = Vec::new();
    for (name, policy) in [("baseline", "mixed2"), ("refit", "mixed2"), ("mixed23", "mixed23"), ("q8", "q8")] {
        let mut recipe = Recipe::new(Target::Uniform(Format::new(8, 64)?));
        (recipe.policy, recipe.method) = (Some(quantloom::load_policy(policy.as_ref())?), Some(Method::Stock));
        if name == "refit" {
            // Calibration reads only a suite's calibration cases.
            (recipe.method, recipe.fit, recipe.calibration) = (Some(Method::Fit), Fit::Classic, Some(suite.into()));
        }
        if let Some(fit) = quantloom::convert(&source, &recipe, &folder.join(name), true, &runtime)?.fit_statistics {
            println!("the refit {fit}");
        }
        builds.push(Source::open(folder.join(name), &Head::Drop, &runtime)?);
    }

    let trial = Trial::of_suite(&Text::of(&source)?, &quantloom::load_suite(suite)?)?;
    let options = ScoreOptions { gates: Some(Gates::default()), ..ScoreOptions::default() };
    let report = quantloom::score(&source, &builds, &trial, &options, &runtime)?;
    let receipt =
        Receipt::new(&source, &builds, &trial, &suite.file_name().unwrap_or_default().to_string_lossy(), &report)?;
    receipt.write(&folder.join("receipt.json"))?;

    for build in &receipt.report.candidates {
        let kls: Vec<_> = build.splits.iter().map(|(split, summary)| format!("{split} KL {:.4}", summary.kl)).collect();
        println!("{:8} {:.2} bpw, {}", build.name, build.bpw, kls.join(", "));
        build
            .failures
            .iter()
            .for_each(|failure| println!("         gate {} failed for {}", failure.gate, failure.scope));
    }
    let selected = &receipt.report.candidates[report.selection.ok_or("the suite has no calibration cases")?.selected];
    let verdict = if selected.failures.is_empty() { "passes" } else { "fails" };
    println!("selected by calibration KL: {}, which {verdict} the gates", selected.name);
    Ok(())
}
