//! What a card says about a build, in Markdown.

use std::collections::BTreeSet;

use bytesize::ByteSize;

use crate::affine::{Fit, FitStatistics};
use crate::arch::Role;
use crate::plan::{Method, PlannedTensor};
use crate::printable;
use crate::publish::manifest::Manifest;
use crate::score::Measured;
use crate::source::{Licence, Origin};

const HEAD_ROW: &str = "MTP head";
const LIMITS: &str = "\
    - This build is not quality qualified. KL says how close its predictions are to the reference's on a small sample. It says\n  \
    nothing of tasks, safety, long contexts or other languages.\n\
    - The figures come from quantloom's own f32 forward pass, and not from MLX on a Mac.\n\
    - `quantloom.json` lists the hash of every input and output. `quantloom verify` checks a copy against it.\n";

pub(super) fn of(manifest: &Manifest, [has_bits_plot, has_kl_plot]: [bool; 2]) -> String {
    let mut text = introduction(manifest);
    text += &format!("\n## What was changed\n\n{}", changes(manifest));
    text += &format!("\n## Allocation\n\n{}", allocation(&manifest.report.tensors));
    if has_bits_plot {
        text += "\n![Bits per weight by layer and role](bits.svg)\n";
    }
    text += &format!("\n## Measured results\n\n{}", measurements(manifest));
    if has_kl_plot {
        text += "![KL against size](kl.svg)\n\n";
    }
    text += &format!("## Limits\n\n{LIMITS}");
    text + &format!("\n## Licence\n\n{}\n\n", licence(&manifest.licence))
}

/// Text that Markdown shows as it is.
fn plain(text: &str) -> String {
    let mut escaped = String::new();
    for character in printable(text).chars() {
        if character.is_ascii_punctuation() && !matches!(character, '-' | '.' | ',' | '/') {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes).display().si())
}

fn named(origin: &Origin) -> String {
    let name = plain(origin.repository.as_ref().unwrap_or(&origin.name));
    match &origin.revision {
        Some(revision) => format!("{name} at revision {}", plain(revision)),
        None => name,
    }
}

fn introduction(Manifest { source, report, tool, .. }: &Manifest) -> String {
    let title = plain(crate::gguf::set_name(&source.name));
    let mut text = format!("\n# {title}, {:.2} bits per weight for MLX\n\n", report.bpw);
    text += &format!("A quantization of {}, made with quantloom {}. ", named(source), plain(&tool.version));
    text += &format!("Its weights take {}.\n\n", size(report.bytes));
    let trust = if report.model_file.is_some() { " --trust-remote-code" } else { "" };
    text += &format!("```sh\nmlx_lm.generate --model THIS_REPOSITORY{trust} --prompt \"Hello\"\n```\n");
    if let Some(name) = &report.model_file {
        text += &format!("\nStock mlx-lm lacks this architecture, so it runs {}.\n", plain(name));
    }
    text + &format!("\nEstimated memory, not measured: {}.\n", report.memory)
}

fn changes(manifest: &Manifest) -> String {
    let rounding = match (manifest.method, manifest.fit) {
        (Method::Stock, _) => "MLX's own rounding",
        (Method::Fit, Fit::Best) => "a weighted least-squares fit of each group",
        (Method::Fit, Fit::Classic) => "a classic Lloyd refit of each group",
        (Method::Compensated, _) => "error compensation, which also moves weights to undo earlier layers' errors",
    };
    let mut text = format!("- The matrices are in MLX's affine formats, by {rounding}. ");
    text += &format!("Scales and other floats are {}.\n", manifest.plan.dtype);
    let fit: FitStatistics = manifest.fit_statistics.values().copied().sum();
    if manifest.method == Method::Fit && fit.groups > 0 {
        text += &format!("- The fit {fit}.\n");
    }
    if manifest.allocation.as_ref().is_some_and(|allocation| allocation.costs_sha256.is_some()) {
        text += "- The formats were chosen by its maker's own table of costs, and not by quantloom's estimates.\n";
    }
    if let Some(imatrix) = manifest.imatrix.as_ref().filter(|_| !manifest.imatrix_superseded) {
        text += &format!("- The importance matrix {} was used.\n", plain(&imatrix.name));
    }
    if let Some(calibration) = &manifest.calibration {
        let name = calibration.file.as_ref().map(|file| plain(&file.name));
        let name = name.as_deref().unwrap_or("quantloom's built-in, model-written text");
        text += &format!(
            "- It was calibrated on {} tokens of {name}",
            calibration.tokens - calibration.built_in_tokens.min(calibration.tokens)
        );
        if calibration.built_in_tokens > 0 {
            text += &format!(", and {} of quantloom's built-in, model-written text", calibration.built_in_tokens);
        }
        text += ".\n";
    }
    if manifest.report.mtp_bytes > 0 {
        let from = manifest.mtp_source.as_ref().map(|origin| format!(", from {}", named(origin))).unwrap_or_default();
        let size = size(manifest.report.mtp_bytes);
        text += &format!("- It holds an MTP head of {size}{from}. Stock mlx-lm ignores the head.\n");
    }
    if manifest.dropped_vision {
        text += "- The vision tower was dropped, so this build reads only text.\n";
    }
    text
}

fn allocation(tensors: &[PlannedTensor]) -> String {
    let mut text = "| Role | Formats (bits/group) | Bits per weight | Size |\n|---|---|---|---|\n".to_owned();
    for row in Role::ALL.iter().map(|role| role.name()).chain([HEAD_ROW]) {
        let in_row = || tensors.iter().filter(|tensor| row == if tensor.mtp { HEAD_ROW } else { &tensor.role });
        let Some(bits) = PlannedTensor::bits_per_weight(in_row()) else { continue };
        let bytes = in_row().map(|tensor| tensor.bytes).sum();
        let formats: BTreeSet<_> = in_row().map(|tensor| tensor.format).collect();
        let formats: Vec<_> =
            formats.iter().map(|format| format.map_or("float".into(), |format| format.to_string())).collect();
        text += &format!("| {} | {} | {bits:.2} | {} |\n", plain(row), formats.join(", "), size(bytes));
    }
    text
}

fn measurements(manifest: &Manifest) -> String {
    let mut text: String = manifest.results.iter().map(|result| results(result, &manifest.source)).collect();
    if manifest.results.is_empty() {
        text += "This build has not been scored on a text of its own.\n\n";
    }
    if let Some(kl) = manifest.held_back_kl {
        text += "On a small slice of the calibration text that was kept out of the statistics, ";
        text += &format!("the KL from the source is {kl:.4}.\n\n");
    }
    text
}

fn results(result: &Measured, source: &Origin) -> String {
    let kinship = match result.reference.differing_file(&source.files) {
        None => "the source",
        Some(_) => "not the files that it was made from",
    };
    let mut text = format!("On {} ({} windows or cases), ", plain(&result.trial), result.cases);
    text += &format!("against {} ({kinship}):\n\n", named(&result.reference));
    text += "| Part | Positions | KL in nats (95% interval) | Top-1 agreement | Perplexity ratio |\n";
    text += "|---|---|---|---|---|\n";
    for (name, summary) in &result.parts {
        let interval = summary.kl_interval.map(|[low, high]| format!(" ({low:.4} to {high:.4})")).unwrap_or_default();
        let ratio = summary.perplexity.as_ref().map(|found| format!("{:.4}", found.ppl_ratio)).unwrap_or_default();
        let top1 = 100.0 * summary.top1;
        text += &format!(
            "| {} | {} | {:.4}{interval} | {top1:.1}% | {ratio} |\n",
            plain(name),
            summary.positions,
            summary.kl
        );
    }
    text += "\n";
    let mut depths = result.mtp_acceptance.iter().flatten();
    if let Some((rate, drafts)) = depths.find_map(|first| Some((first.rate?, first.drafts))) {
        text += &format!("The trunk accepts {:.1}% of {drafts} first MTP drafts. ", 100.0 * rate);
    }
    match result.failed_gates {
        None => {}
        Some(0) => text += "All gates passed. ",
        Some(failed) => text += &format!("**Gates failed: {failed}.** "),
    }
    text + &format!("The receipt's SHA-256 is {}.\n\n", plain(&result.receipt.sha256))
}

fn licence(licence: &Licence) -> String {
    let stated: Vec<_> = licence.ids().chain(&licence.name).chain(&licence.link).map(|text| plain(text)).collect();
    let mut text = match stated.is_empty() {
        true => "The source's metadata states no licence. Find its terms before you share this build.".to_owned(),
        false => format!("The source's licence applies: {}.", stated.join(", ")),
    };
    if !licence.notices.is_empty() {
        text += &format!(" Its notices are in {}.", plain(&licence.notices.join(", ")));
    }
    text
}
