//! Plans for people.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use quantloom::arch::Role;
use quantloom::{Converted, FrontierPoint, Method, PlanReport, PlannedTensor, Unit};

use crate::table::{size, table};

const DEPTH_COLUMNS: usize = 6;

fn totals(report: &PlanReport) -> Vec<String> {
    let head = match report.mtp_bytes {
        0 => String::new(),
        bytes => format!(", of it {} for the MTP head", size(bytes)),
    };
    let mut lines = vec![
        format!("{} ({} bytes{head}), {:.3} bits per weight", size(report.bytes), report.bytes, report.bpw),
        format!("decoding one token reads {}", size(report.read_bytes_per_token)),
        format!("estimated memory: {}", report.memory),
    ];
    lines.extend(report.predicted_kl.map(|kl| format!("predicted KL: {kl:.4}")));
    lines
}

pub fn converted(output: &Path, built: &Converted) -> Vec<String> {
    let mut lines = totals(&built.plan);
    lines[0].insert_str(0, &format!("wrote {}: ", output.display()));
    lines.extend(built.measured_kl.map(|kl| format!("measured KL on held-back calibration text: {kl:.4}")));
    if built.method == Method::Fit {
        lines.extend(built.fit_statistics.map(|fit| format!("the fit {fit}")));
    }
    lines.extend(built.plan.model_file.as_ref().map(|name| format!("mlx-lm needs --trust-remote-code to run {name}")));
    lines
}

fn bits_per_weight<'a>(tensors: impl Iterator<Item = &'a PlannedTensor>) -> String {
    PlannedTensor::bits_per_weight(tensors).map(|bits| format!("{bits:.2}")).unwrap_or_default()
}

fn depth_name(layers: &Range<usize>) -> String {
    if layers.len() == 1 { layers.start.to_string() } else { format!("{}-{}", layers.start, layers.end - 1) }
}

fn by_role_and_depth(report: &PlanReport) -> Vec<String> {
    let trunk = || report.tensors.iter().filter(|tensor| !tensor.mtp);
    let layers = trunk().filter_map(|tensor| tensor.layer).max().map_or(1, |last| last + 1);
    let span = layers.div_ceil(DEPTH_COLUMNS);
    let depths: Vec<_> = (0..layers).step_by(span).map(|first| first..layers.min(first + span)).collect();
    let mut header = vec!["bits per weight in layers".to_owned()];
    header.extend(depths.iter().map(depth_name));
    header.extend(["all".into(), "size".into()]);

    let mut rows = Vec::new();
    for role in Role::ALL.iter().map(|role| role.name()) {
        let tensors = || trunk().filter(|tensor| tensor.role == role);
        if tensors().next().is_none() {
            continue;
        }
        let mut row = vec![role.to_owned()];
        for depth in &depths {
            let is_inside = |tensor: &&PlannedTensor| tensor.layer.is_some_and(|layer| depth.contains(&layer));
            row.push(bits_per_weight(tensors().filter(is_inside)));
        }
        row.push(bits_per_weight(tensors()));
        row.push(size(tensors().map(|tensor| tensor.bytes).sum()));
        rows.push(row);
    }
    table(&header, rows)
}

fn overruled(report: &PlanReport) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for entry in &report.overruled {
        by_reason.entry(&entry.reason).or_default().push(entry);
    }
    let rows = by_reason.into_iter().map(|(reason, entries)| {
        let bytes: i64 = entries.iter().map(|entry| entry.extra_bytes).sum();
        let sign = if bytes < 0 { '-' } else { '+' };
        let bytes = format!("{sign}{}", size(bytes.unsigned_abs()));
        vec![reason.clone(), entries.len().to_string(), bytes, entries[0].name.clone()]
    });
    table(&["the metric was overruled by", "tensors", "bytes", "for example"], rows)
}

fn cost_name(unit: Option<Unit>) -> &'static str {
    match unit {
        Some(Unit::Nats) => "predicted KL",
        Some(Unit::RoleWeighted) => "role-weighted error",
        _ => "raw error",
    }
}

pub fn plan(report: &PlanReport) -> Vec<String> {
    let mut lines = [totals(report), by_role_and_depth(report), overruled(report)].concat();
    let Some((cost, gap)) = report.cost.zip(report.gap) else { return lines };
    lines.push(String::new());
    lines.push(format!(
        "{}: {cost:.4e}, within {:.3}% of the least possible",
        cost_name(report.cost_unit),
        100.0 * gap
    ));
    let limits = [("the constraints", report.unconstrained_cost), ("the cap on bytes read", report.uncapped_cost)];
    for (limit, cost_without) in limits {
        if let Some(less) = cost_without.filter(|&less| less < cost) {
            lines.push(format!("without {limit}: {less:.4e}, so this costs {:.1}% more", 100.0 * (cost / less - 1.0)));
        }
    }
    lines
}

/// One row for each quarter of a bit, up to 8.5.
pub fn frontier(points: &[FrontierPoint], unit: Option<Unit>) -> Vec<String> {
    let mut shown: Vec<_> = points.iter().filter(|point| point.bpw < 8.75).collect();
    shown.dedup_by_key(|point| (point.bpw * 4.0) as u32);
    let rows = shown
        .into_iter()
        .map(|point| vec![size(point.bytes), format!("{:.2}", point.bpw), format!("{:.3e}", point.cost)]);
    table(&["size", "bits per weight", cost_name(unit)], rows)
}
