//! The command's time and peak memory on generated checkpoints with the geometry of a 122B model.

use crate::{Result, generate, measure};

/// `options` are layer counts, by default 4 and 12, and `calibrated` for a calibrated conversion of the first.
pub fn table(options: &[String]) -> Result<()> {
    let mut sizes: Vec<usize> = options.iter().filter_map(|option| option.parse().ok()).collect();
    if sizes.is_empty() {
        sizes = vec![4, 12];
    }
    println!("| Layers | Job | Time and peak memory |\n|---|---|---|");
    for (index, &layers) in sizes.iter().enumerate() {
        let scratch = tempfile::tempdir()?;
        let folder = scratch.path();
        // Q8_0 and a 3-bit build of it.
        let (needed, free) = (3_700_000_000 * (layers as u64 + 2), fs4::available_space(folder)?);
        if needed > free {
            return Err(format!("{layers} layers need {needed} bytes in TMPDIR, and {free} are free").into());
        }
        generate::checkpoint(&folder.join("source"), &folder.join("imatrix.gguf"), layers)?;
        std::fs::copy(generate::fixture("prose.txt"), folder.join("text"))?;
        let calibrated = index == 0 && options.iter().any(|option| option == "calibrated");
        let jobs = ["convert source -o out --bpw 3 --imatrix imatrix.gguf", "score source out --text text --windows 1"];
        for job in jobs.into_iter().chain(calibrated.then_some("convert source -o out --force --bpw 4.5 --tokens 256"))
        {
            println!("| {layers} | `{job}` | {} |", measure::quantloom(folder, job)?);
        }
    }
    Ok(())
}
