//! The model card: a `README.md` for the hub, with its plots.

use std::path::Path;

use bytesize::ByteSize;
use serde_json::json;

use crate::affine::{Fit, FitStatistics};
use crate::arch::Role;
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{self, Staging};
use crate::licence::split_front_matter;
use crate::{Manifest, Measured, Method, Origin, PlannedTensor, Receipt, Result, plots};

pub(crate) const README: &str = "README.md";
const BEGIN: &str = "<!-- quantloom writes everything from here to its closing mark. Add your own text outside. -->";
const END: &str = "<!-- end of quantloom -->";
const YAML_BEGIN: &str = "# quantloom writes these fields. Add your own after its closing mark.";
const YAML_END: &str = "# end of quantloom";

/// Writes the card of the build in `folder` anew, with the results of a score `receipt` if one is given, and keeps the
/// manifest true. Text outside the card's marks stays. A result replaces an earlier one on the same reference and
/// tokens. No weights are read, and the manifest's entries for them stay as they are.
///
/// # Errors
/// If the build has no manifest, another run is writing it, or the receipt is for other weights.
pub fn update_card(folder: &Path, receipt: Option<&Path>) -> Result<Manifest> {
    let _claim = Staging::in_place(folder)?;
    let mut manifest = Manifest::read(folder)?;
    if let Some(path) = receipt {
        let result = Receipt::read(path)?.measured(path, &manifest.files)?;
        manifest.results.retain(|earlier| {
            (&earlier.tokens_sha256, &earlier.reference.files) != (&result.tokens_sha256, &result.reference.files)
        });
        manifest.results.push(result);
    }
    for (name, contents) in files(&manifest, folder)? {
        let Some(contents) = contents else { continue };
        checkpoint::files::write_atomically(&folder.join(name), |out| out.write_all(contents.as_bytes()))?;
        manifest.list(name, Some(&contents));
    }
    checkpoint::files::write_atomically(&folder.join(MANIFEST_FILE), |out| out.write_all(manifest.text().as_bytes()))?;
    Ok(manifest)
}

/// The card that is in `folder` already, or an empty one.
pub(crate) fn existing(folder: &Path) -> Result<String> {
    let path = folder.join(README);
    Ok(path.exists().then(|| checkpoint::files::read_text(&path)).transpose()?.unwrap_or_default())
}

/// The card and each plot that there is data for, around what the user wrote in the card of `folder`.
pub(crate) fn files(manifest: &Manifest, folder: &Path) -> Result<[(&'static str, Option<String>); 3]> {
    let points = manifest
        .results
        .iter()
        .filter_map(|result| Some((result.trial.as_str(), manifest.report.bytes, result.parts.first()?.1.kl)));
    let held_back = manifest.held_back_kl.map(|kl| ("held-back calibration text", manifest.report.bytes, kl));

    let kl = plots::kl_by_size(&manifest.frontier, &points.chain(held_back).collect::<Vec<_>>());
    let (existing, ours) = (existing(folder)?, front_matter(manifest));
    let (yaml, text) = split_front_matter(&existing).unwrap_or(("", &existing));
    // Fields without our marks are all the user's, and a second copy of a key would make them invalid.
    let yaml = spliced(yaml, [YAML_BEGIN, YAML_END], &ours).unwrap_or_else(|| match yaml.trim() {
        "" => format!("\n{YAML_BEGIN}\n{ours}{YAML_END}"),
        _ => yaml.to_owned(),
    });
    let ours = body(manifest, kl.is_some());
    let text = spliced(text, [BEGIN, END], &ours).unwrap_or_else(|| format!("{text}\n{BEGIN}\n{ours}{END}\n"));
    Ok([
        (README, Some(format!("---{yaml}\n---\n{text}"))),
        ("bits.svg", Some(plots::bits_by_layer(&manifest.report))),
        ("kl.svg", kl),
    ])
}

/// `text` with `ours` between the marks, if it has them on lines of their own.
fn spliced(text: &str, [begin, end]: [&str; 2], ours: &str) -> Option<String> {
    let (before, rest) = text.split_once(&format!("{begin}\n"))?;
    Some(format!("{before}{begin}\n{ours}{end}{}", rest.split_once(&format!("\n{end}"))?.1))
}

/// Text that Markdown shows as it is.
fn plain(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        _ if c.is_control() => " ".to_owned(),
        '-' | '.' | ',' | '/' => c.to_string(),
        _ if c.is_ascii_punctuation() => format!("\\{c}"),
        _ => c.to_string(),
    });
    escaped.collect()
}

fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes).display().si())
}

/// JSON is YAML, so no value can break out of its field.
fn front_matter(Manifest { source, licence, .. }: &Manifest) -> String {
    let fields = [
        ("library_name", json!("mlx")),
        ("pipeline_tag", json!("text-generation")),
        ("tags", json!(["mlx", "quantloom"])),
        ("license", json!(licence.id)),
        ("license_name", json!(licence.name)),
        ("license_link", json!(licence.link)),
        ("base_model", json!(source.repository)),
        ("base_model_relation", json!(source.repository.as_ref().map(|_| "quantized"))),
    ];
    fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| format!("{key}: {value}\n")).collect()
}

fn named(origin: &Origin) -> String {
    let revision = origin.revision.as_ref().map(|revision| format!(" at revision {}", plain(revision)));
    plain(origin.repository.as_ref().unwrap_or(&origin.name)) + &revision.unwrap_or_default()
}

fn body(manifest: &Manifest, kl_plot: bool) -> String {
    let (report, title) = (&manifest.report, crate::gguf::set_name(&manifest.source.name));
    let own_code = manifest.report.model_file.as_ref();
    let mut text = format!(
        "\n# {}, {:.2} bits per weight for MLX\n\nA quantization of {}, made with quantloom {}. Its weights take {}.\n\n\
         ```sh\nmlx_lm.generate --model THIS_REPOSITORY{} --prompt \"Hello\"\n```\n",
        plain(title),
        report.bpw,
        named(&manifest.source),
        plain(&manifest.tool.version),
        size(report.bytes),
        own_code.map_or("", |_| " --trust-remote-code"),
    );
    text.extend(own_code.map(|name| format!("\nStock mlx-lm lacks this architecture, so it runs {}.\n", plain(name))));
    text += &format!("\nEstimated memory, not measured: {}.\n", report.memory);
    text += &format!("\n## What was changed\n\n{}\n## Allocation\n\n{}\n", changes(manifest), allocation(manifest));
    text += "![Bits per weight by layer and role](bits.svg)\n\n## Measured results\n\n";
    if manifest.results.is_empty() {
        text += "This build has not been scored on a text of its own.\n\n";
    }
    text.extend(manifest.results.iter().map(|result| results(result, &manifest.source)));
    text.extend(manifest.held_back_kl.map(|kl| {
        format!("On a small slice of the calibration text that was kept out of the statistics, the KL from the source is {kl:.4}.\n\n")
    }));
    text.extend(kl_plot.then_some("![KL against size](kl.svg)\n\n"));
    text + "## Limits\n\n\
        - This build is not quality qualified. KL says how close its predictions are to the reference's on a small sample. It says\n  \
        nothing of tasks, safety, long contexts or other languages.\n\
        - The figures come from quantloom's own f32 forward pass, and not from MLX on a Mac.\n\
        - `quantloom.json` lists the hash of every input and output. `quantloom verify` checks a copy against it.\n\n\
        ## Licence\n\n"
        + &licence(manifest)
}

fn changes(manifest: &Manifest) -> String {
    let rounding = match (manifest.method, manifest.fit) {
        (Method::Stock, _) => "MLX's own rounding",
        (Method::Fit, Fit::Best) => "a weighted least-squares fit of each group",
        (Method::Fit, Fit::Classic) => "a classic Lloyd refit of each group",
        (Method::Compensated, _) => "error compensation, which also moves weights to undo earlier layers' errors",
    };
    let fit: FitStatistics = manifest.fit_statistics.values().copied().sum();
    let imatrix = manifest.imatrix.as_ref().filter(|_| !manifest.imatrix_superseded);
    let lines = [
        Some(format!(
            "The matrices are in MLX's affine formats, by {rounding}. Scales and other floats are {}.",
            manifest.plan.dtype
        )),
        (manifest.method == Method::Fit && fit.groups > 0).then(|| format!("The fit {fit}.")),
        imatrix.map(|file| format!("The importance matrix {} was used.", plain(&file.name))),
        manifest.calibration.as_ref().map(|text| {
            let name =
                text.file.as_ref().map_or("quantloom's built-in, model-written text".into(), |file| plain(&file.name));
            format!("It was calibrated on {} tokens of {name}.", text.tokens)
        }),
        (manifest.report.mtp_bytes > 0).then(|| {
            let from =
                manifest.mtp_source.as_ref().map(|origin| format!(", from {}", named(origin))).unwrap_or_default();
            format!("It holds an MTP head of {}{from}. Stock mlx-lm ignores the head.", size(manifest.report.mtp_bytes))
        }),
        manifest.dropped_vision.then(|| "The vision tower was dropped, so this build reads only text.".into()),
    ];
    lines.into_iter().flatten().map(|line| format!("- {line}\n")).collect()
}

fn allocation(manifest: &Manifest) -> String {
    let row = |name: &str| {
        let tensors =
            manifest.report.tensors.iter().filter(|tensor| name == if tensor.mtp { "MTP head" } else { &tensor.role });
        let (bits, bytes) = (PlannedTensor::bits_per_weight(tensors.clone())?, tensors.clone().map(|t| t.bytes).sum());
        let formats: std::collections::BTreeSet<_> = tensors.map(|tensor| tensor.format).collect();
        let formats: Vec<_> =
            formats.iter().map(|format| format.map_or("float".into(), |format| format.to_string())).collect();
        Some(format!("| {} | {} | {bits:.2} | {} |\n", plain(name), formats.join(", "), size(bytes)))
    };
    let rows: String = Role::ALL.iter().map(|role| role.name()).chain(["MTP head"]).filter_map(row).collect();
    format!("| Role | Formats (bits/group) | Bits per weight | Size |\n|---|---|---|---|\n{rows}")
}

fn results(result: &Measured, source: &Origin) -> String {
    let kinship = if result.reference.differing_file(&source.files).is_none() {
        "the source"
    } else {
        "not the files that it was made from"
    };
    let mut text = format!(
        "On {} ({} windows or cases), against {} ({kinship}):\n\n\
         | Part | Positions | KL in nats (95% interval) | Top-1 agreement | Perplexity ratio |\n|---|---|---|---|---|\n",
        plain(&result.trial),
        result.cases,
        named(&result.reference)
    );
    for (name, summary) in &result.parts {
        let interval = summary.kl_interval.map(|[low, high]| format!(" ({low:.4} to {high:.4})")).unwrap_or_default();
        let ratio = summary.perplexity.as_ref().map(|found| format!("{:.4}", found.ppl_ratio)).unwrap_or_default();
        let (positions, kl, top1) = (summary.positions, summary.kl, 100.0 * summary.top1);
        text += &format!("| {} | {positions} | {kl:.4}{interval} | {top1:.1}% | {ratio} |\n", plain(name));
    }
    text += "\n";
    if let Some((rate, drafts)) =
        result.mtp_acceptance.iter().flatten().find_map(|first| Some((first.rate?, first.drafts)))
    {
        text += &format!("The trunk accepts {:.1}% of {drafts} first MTP drafts. ", 100.0 * rate);
    }
    text.extend(
        result.failed_gates.map(|failed| {
            if failed == 0 { "All gates passed. ".into() } else { format!("**Gates failed: {failed}.** ") }
        }),
    );
    text + &format!("The receipt's SHA-256 is {}.\n\n", plain(&result.receipt.sha256))
}

fn licence(Manifest { licence, .. }: &Manifest) -> String {
    let stated: Vec<_> =
        [&licence.id, &licence.name, &licence.link].into_iter().flatten().map(|text| plain(text)).collect();
    let mut text = match stated.is_empty() {
        true => "The source's metadata states no licence. Find its terms before you share this build.".to_owned(),
        false => format!("The source's licence applies: {}.", stated.join(", ")),
    };
    if !licence.notices.is_empty() {
        text += &format!(" Its notices are in {}.", plain(&licence.notices.join(", ")));
    }
    text + "\n\n"
}
