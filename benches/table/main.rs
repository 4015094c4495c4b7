//! Prints Markdown tables of every crate's hot calls and every command, on one thread and on all, beside the peers
//! and this machine's limits.
//!
//!     cargo bench --bench table -- [MODEL...]
//!     cargo bench --bench table -- crates [PART_OF_A_NAME]
//!     cargo bench --bench table -- commands [MODEL...]
//!     cargo bench --bench table -- scale [LAYERS...] [calibrated]
//!
//! A MODEL is a safetensors folder with `MODEL-bf16.gguf` and `MODEL-q8_0.gguf` beside it. Its peers are timed if
//! `llama-quantize` and a `python` with mlx-lm and llama-cpp-python are on the path.

#[path = "../cases.rs"]
mod cases;
mod commands;
mod crates;
mod generate;
mod measure;
mod scale;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.split_first().map(|(first, rest)| (first.as_str(), rest)) {
        Some(("crates", part)) => crates::table(&part.join(" ")),
        Some(("commands", models)) => commands::table(models),
        Some(("scale", options)) => scale::table(options),
        _ => crates::table("").and_then(|()| commands::table(&arguments)),
    }
}
