//! A release check: scores builds on a suite, and fails unless each keeps the gates in every language.
//!
//!     cargo run --release --example gates -- MODEL builtin MAX_KL BUILD...

use std::process::ExitCode;

use quantloom::metrics::Gates;
use quantloom::{Head, Runtime, ScoreOptions, Source, Text, Trial};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let [_, model, suite, kl, builds @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: gates MODEL SUITE MAX_KL BUILD...".into());
    };
    let runtime = Runtime::default();
    let open = |path| Source::open(path, &Head::Drop, &runtime);
    let (source, builds) = (open(model)?, builds.iter().map(open).collect::<Result<Vec<_>, _>>()?);
    let trial = Trial::of_suite(&Text::of(&source)?, &quantloom::load_suite(suite.as_ref())?)?;
    let options = ScoreOptions { gates: Some(Gates { kl: kl.parse()?, ..Gates::default() }), ..Default::default() };

    let report = quantloom::score(&source, &builds, &trial, &options, &runtime)?;
    for build in &report.candidates {
        println!("{} at {:.2} bits per weight", build.name, build.bpw);
        for (language, found) in &build.languages {
            println!("  {language}: KL {:.4}, top-1 {:.1}%", found.kl, 100.0 * found.top1);
        }
        for failure in &build.failures {
            println!("  {} fails {}: {:.4} against {}", failure.scope, failure.gate, failure.value, failure.limit);
        }
    }
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
