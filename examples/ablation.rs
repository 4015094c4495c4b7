//! Calibrates once, then converts under each setting read from standard input and prints the KL on held-back text.
//!
//!     echo '3.5 {"output_correction": 0}' | cargo run --release --example ablation -- MODEL TEXT TOKENS
//!
//! Each line is a budget in bits per weight and the fields of `Tuning` to change. The results are CSV.

use std::path::Path;

use quantloom::{Calibration, Corpus, Head, Recipe, Runtime, Source, Target, Tuning, convert_calibrated};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, text, tokens] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: ablation MODEL TEXT TOKENS".into());
    };
    let (runtime, scratch, defaults) = (Runtime::default(), tempfile::tempdir()?, Tuning::default());
    let source = Source::open(model, &Head::Drop, &runtime)?;
    let corpus = Corpus::spread(&source, Some(Path::new(text)), Some(tokens.parse()?), defaults.short_share, &runtime)?;
    let calibration = Calibration::run(&source, &corpus, &runtime)?;

    println!("bpw,changes,predicted_kl,measured_kl,seconds,kl_by_window");
    for line in std::io::stdin().lines() {
        let line = line?;
        let (bpw, changes) = line.split_once(' ').unwrap_or((&line, "{}"));
        let recipe =
            Recipe { tuning: serde_json::from_str(changes)?, ..Recipe::new(Target::BitsPerWeight(bpw.parse()?)) };
        let started = std::time::Instant::now();
        let built = convert_calibrated(&source, &recipe, &calibration, &scratch.path().join("build"), true, &runtime)?;
        let [predicted, measured] = [built.plan.predicted_kl, built.measured_kl].map(|kl| kl.unwrap_or(f64::NAN));
        let (changes, seconds) = (changes.replace('"', ""), started.elapsed().as_secs());
        println!("{bpw},\"{changes}\",{predicted:.4},{measured:.4},{seconds},\"{:.3?}\"", built.measured_kl_by_window);
    }
    Ok(())
}
