//! How many tokens should a build's MTP head draft? Measures its acceptance, and weighs that against a runtime's speed.
//!
//!     cargo run --release --example draft_depth -- MODEL BUILD TEXT 47.7 31.8 24.0
//!
//! The numbers are the runtime's cycles per second when it verifies 1, 2, 3... tokens at once.

use quantloom::mtp::{self, Cycle};
use quantloom::{Head, Runtime, Source, Text, Trial};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, build, text, speeds @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: draft_depth MODEL BUILD TEXT CYCLES_PER_SECOND...".into());
    };
    let cycles = speeds.iter().map(|speed| speed.parse().map(Cycle::single_run)).collect::<Result<Vec<_>, _>>()?;
    let runtime = Runtime::default();
    let (source, build) = (Source::open(model, &Head::Keep, &runtime)?, Source::open(build, &Head::Keep, &runtime)?);
    let trial = Trial::of_text(&Text::of(&source)?, text.as_ref(), 2, 512)?;
    let report = quantloom::score(&source, &[build], &trial, &Default::default(), &runtime)?;
    let acceptances = report.candidates[0].mtp_acceptance.as_ref().ok_or("the build has no MTP head")?;
    let rates: Vec<f64> = acceptances.iter().map_while(|acceptance| acceptance.rate).collect();

    let advice = mtp::advise(&rates, &cycles)?;
    println!("depth  accepted  tokens/s  gain");
    for (depth, rate) in advice.depths.iter().zip([1.0].iter().chain(&rates)) {
        println!("{:5}  {:7.1}%  {:8.1}  {:.2}", depth.depth, 100.0 * rate, depth.tokens_per_second, depth.gain);
    }
    println!("draft {} token(s) per cycle", advice.depth);
    Ok(())
}
