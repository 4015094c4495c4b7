//! From a GGUF to an MLX build of 5.5 bits per weight: fitted to an imatrix, with another GGUF's types as floors, and
//! with the MTP head grafted on afterwards.
//!
//!     cargo run --release --example gguf_to_mlx -- MODEL.gguf IMATRIX FLOORS.gguf HEAD.gguf OUTPUT_FOLDER

use std::path::Path;

use quantloom::{Head, Recipe, Runtime, Source, Target, mtp};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, imatrix, floors, head, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: gguf_to_mlx MODEL.gguf IMATRIX FLOORS.gguf HEAD.gguf OUTPUT_FOLDER".into());
    };
    let (runtime, output) = (Runtime::default(), Path::new(output));
    let source = Source::open(model, &Head::Drop, &runtime)?;
    let recipe = Recipe {
        imatrix: Some(imatrix.into()),
        floors_from: vec![floors.into()],
        ..Recipe::new(Target::BitsPerWeight(5.5))
    };
    let built = quantloom::convert(&source, &recipe, output, false, &runtime)?.plan;
    println!("trunk: {} bytes, {:.2} bits per weight", built.bytes, built.bpw);
    for tensor in &built.overruled {
        println!("  {}: {}, for {:+} bytes", tensor.name, tensor.reason, tensor.extra_bytes);
    }

    let grafted = quantloom::graft(output, Path::new(head), mtp::DEFAULT_BITS, &runtime)?;
    println!("with the head: {} bytes", grafted.bytes);
    match quantloom::verify(output, &runtime)?.problems.first() {
        Some(problem) => Err(problem.as_str().into()),
        None => Ok(()),
    }
}
