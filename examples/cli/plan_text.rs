//! Plans for people.

use std::collections::BTreeMap;
use std::path::Path;

use quantloom::arch::Role;
use quantloom::{Converted, FrontierPoint, Method, PlanReport, PlannedTensor, Unit};

use crate::table::{size, table};

const DEPTH_COLUMNS: usize = 6;

fn totals(report: &PlanReport) -> String {
    let head = if report.mtp_bytes > 0 {
        format!(", of it {} for the MTP head", size(report.mtp_bytes))
    } else {
        String::new()
    };
    let mut text =
        format!("{} ({} bytes{head}), {:.3} bits per weight\n", size(report.bytes), report.bytes, report.bpw);
    text += &format!("decoding one token reads {}\n", size(report.read_bytes_per_token));
    text += &format!("estimated memory: {}\n", report.memory);
    text.extend(report.predicted_kl.map(|kl| format!("predicted KL: {kl:.4}\n")));
    text
}

pub fn converted(output: &Path, built: &Converted) -> String {
    let measured = built.measured_kl.map(|kl| format!("measured KL on held-back calibration text: {kl:.4}\n"));
    let mut text = format!("wrote {}: {}{}", output.display(), totals(&built.plan), measured.unwrap_or_default());
    text.extend(built.fit_statistics.filter(|_| built.method == Method::Fit).map(|fit| format!("the fit {fit}\n")));
    text.extend(built.plan.model_file.as_ref().map(|name| format!("mlx-lm needs --trust-remote-code to run {name}\n")));
    text
}

fn bits_per_weight<'a>(tensors: impl Iterator<Item = &'a PlannedTensor>) -> String {
    PlannedTensor::bits_per_weight(tensors).map(|bits| format!("{bits:.2}")).unwrap_or_default()
}

fn by_role_and_depth(report: &PlanReport) -> String {
    let trunk = || report.tensors.iter().filter(|tensor| !tensor.mtp);
    let layers = trunk().filter_map(|tensor| tensor.layer).max().map_or(1, |last| last + 1);
    let span = layers.div_ceil(DEPTH_COLUMNS);
    let depths: Vec<_> = (0..layers).step_by(span).map(|first| first..=(first + span).min(layers) - 1).collect();
    let names = depths.iter().map(|depth| {
        if depth.start() == depth.end() {
            depth.start().to_string()
        } else {
            format!("{}-{}", depth.start(), depth.end())
        }
    });
    let header: Vec<String> =
        ["bits per weight in layers".into()].into_iter().chain(names).chain(["all".into(), "size".into()]).collect();
    let rows = Role::ALL.iter().map(|role| role.name()).filter(|&role| trunk().any(|tensor| tensor.role == role)).map(
        |role| {
            let tensors = || trunk().filter(move |tensor| tensor.role == role);
            let cells = depths.iter().map(|depth| {
                bits_per_weight(tensors().filter(|t| t.layer.is_some_and(|layer| depth.contains(&layer))))
            });
            let whole = [bits_per_weight(tensors()), size(tensors().map(|tensor| tensor.bytes).sum())];
            [role.to_owned()].into_iter().chain(cells).chain(whole).collect()
        },
    );
    table(&header, rows)
}

fn cost_name(unit: Option<Unit>) -> &'static str {
    match unit {
        Some(Unit::Nats) => "predicted KL",
        Some(Unit::RoleWeighted) => "role-weighted error",
        _ => "raw error",
    }
}

pub fn plan(report: &PlanReport) -> String {
    let (mut text, name) = (totals(report) + &by_role_and_depth(report), cost_name(report.cost_unit));
    let mut overruled = BTreeMap::new();
    for entry in &report.overruled {
        let (count, bytes, _) = overruled.entry(&entry.reason).or_insert((0, 0, &entry.name));
        (*count, *bytes) = (*count + 1, *bytes + entry.extra_bytes);
    }
    let rows = overruled.into_iter().map(|(reason, (count, bytes, first))| {
        vec![
            reason.clone(),
            count.to_string(),
            format!("{}{}", if bytes < 0 { "-" } else { "+" }, size(bytes.unsigned_abs())),
            first.clone(),
        ]
    });
    text += &table(&["the metric was overruled by", "tensors", "bytes", "for example"], rows);
    let Some((cost, gap)) = report.cost.zip(report.gap) else { return text };
    text += &format!("\n{name}: {cost:.4e}, within {:.3}% of the least possible\n", 100.0 * gap);
    for (without, what) in
        [(report.unconstrained_cost, "the constraints"), (report.uncapped_cost, "the cap on bytes read")]
    {
        text.extend(without.filter(|&less| less < cost).map(|less| {
            format!("without {what}: {less:.4e}, so this costs {:.1}% more\n", 100.0 * (cost / less - 1.0))
        }));
    }
    text
}

/// One row for each quarter of a bit, up to 8.5.
pub fn frontier(points: &[FrontierPoint], unit: Option<Unit>) -> String {
    let mut shown: Vec<_> = points.iter().filter(|point| point.bpw < 8.75).collect();
    shown.dedup_by_key(|point| (point.bpw * 4.0) as u32);
    let rows = shown
        .into_iter()
        .map(|point| vec![size(point.bytes), format!("{:.2}", point.bpw), format!("{:.3e}", point.cost)]);
    table(&["size", "bits per weight", cost_name(unit)], rows)
}
