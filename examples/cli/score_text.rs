//! Scores for people.

use quantloom::metrics::Summary;
use quantloom::mtp::{Acceptance, Advice};
use quantloom::{CandidateReport, ScoreReport};

use crate::table::{size, table};

fn interval(ends: Option<[f64; 2]>, show: impl Fn(f64) -> String) -> String {
    ends.map(|[low, high]| format!(" (95%: {} to {})", show(low), show(high))).unwrap_or_default()
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Four significant digits, however small.
fn figure(value: f64) -> String {
    if value == 0.0 || value.abs() >= 0.01 { format!("{value:.4}") } else { format!("{value:.3e}") }
}

fn acceptance(rates: &[Acceptance]) -> String {
    let depth =
        |a: &Acceptance| format!("depth {}: {} of {}", a.depth, a.rate.map_or("none".into(), percent), a.drafts);
    rates.iter().map(depth).collect::<Vec<_>>().join(", ")
}

fn summary(summary: &Summary) -> Vec<String> {
    let error = summary.kl_standard_error.map(|error| format!(" ± {}", figure(error))).unwrap_or_default();
    let [kl, median, p99, max] = [summary.kl, summary.kl_median, summary.kl_p99, summary.kl_max].map(figure);
    let kl_interval = interval(summary.kl_interval, figure);
    let kl = format!("  KL          {kl}{error}{kl_interval}; median {median}, 99th percentile {p99}, largest {max}");
    let mut top1 = format!("  top-1       {}{}", percent(summary.top1), interval(summary.top1_interval, percent));
    if let Some([close, near]) = summary.near_ties.map(|shares| shares.map(percent)) {
        top1 += &format!("; the source's margin was under 0.1 in {close} of the misses, under 0.5 in {near}");
    }
    let Some(found) = &summary.perplexity else { return vec![kl, top1] };

    let mut perplexity = format!("  perplexity  {:.4} against {:.4}", found.ppl_candidate, found.ppl_reference);
    perplexity += &format!(", ratio {:.4}{}", found.ppl_ratio, interval(found.ppl_ratio_interval, figure));
    let [by_token, by_window] =
        [found.paired_by_token.p, found.paired_by_window.p].map(|p| p.map_or("unknown".into(), figure));
    perplexity += &format!("; paired t-test p = {by_token} by token, {by_window} by window");
    let [rmse, largest] = [found.log_probability_rmse, found.log_probability_max].map(figure);
    vec![kl, top1, perplexity, format!("  log p       RMSE {rmse}, largest difference {largest}")]
}

fn draft_depth(Advice { depth, depths }: &Advice) -> String {
    let speeds: Vec<_> = depths.iter().map(|at| format!("{:.1}", at.tokens_per_second)).collect();
    let gain = depths[*depth].gain;
    format!("  draft {depth} deep, for a gain of {gain:.2} (tokens a second from depth 0: {})", speeds.join(", "))
}

/// A row for each case, each language and, if there are several, each split.
fn parts(report: &CandidateReport) -> Vec<String> {
    let row = |name: String, positions: usize, kl, top1, ratio: Option<f64>| {
        vec![name, positions.to_string(), figure(kl), percent(top1), ratio.map(figure).unwrap_or_default()]
    };
    let mut rows = Vec::new();
    for case in &report.cases {
        rows.push(row(format!("  {}", case.id), case.positions, case.kl, case.top1, case.ppl_ratio));
    }
    let splits = report.splits.iter().filter(|_| report.splits.len() > 1);
    for (name, group) in report.languages.iter().chain(splits) {
        let ratio = group.perplexity.as_ref().map(|found| found.ppl_ratio);
        rows.push(row(format!("  all {name}"), group.positions, group.kl, group.top1, ratio));
    }
    table(&["", "positions", "KL", "top-1", "perplexity ratio"], rows)
}

fn candidate(report: &CandidateReport, advice: Option<&Advice>) -> Vec<String> {
    let trunk = format!("a trunk of {}, {:.3} bits per weight", size(report.bytes), report.bpw);
    let mut lines = vec![format!("{}: {trunk}, {} positions", report.name, report.summary.positions)];
    lines.extend(summary(&report.summary));
    if report.perplexity_is_blind {
        lines.push("  Perplexity sees no difference between this build and the source, but KL does.".into());
    }
    lines.extend(report.mtp_acceptance.as_ref().map(|rates| format!("  MTP drafts  {}", acceptance(rates))));
    lines.extend(advice.map(draft_depth));
    lines.extend(parts(report));
    for failure in &report.failures {
        let value = figure(failure.value);
        lines.push(format!("  gate failed: {} of {} is {value}, limit {}", failure.gate, failure.scope, failure.limit));
    }
    if !report.failures.is_empty() && report.splits.len() > 1 {
        lines.push("  (gates leave out the calibration cases of each language that has heldout ones)".into());
    }
    lines.push(String::new());
    lines
}

pub fn score(report: &ScoreReport, advice: &[Option<Advice>]) -> Vec<String> {
    let name = |index: usize| report.candidates[index].name.as_str();
    let mut lines = Vec::new();
    for (report, advice) in report.candidates.iter().zip(advice) {
        lines.extend(candidate(report, advice.as_ref()));
    }
    if let Some(rates) = &report.source_mtp_acceptance {
        lines.push(format!("the source's MTP drafts: {}", acceptance(rates)));
    }
    for pair in &report.pairs {
        let [first, second] = pair.candidates.map(name);
        let difference = figure(pair.kl_difference.mean) + &interval(pair.kl_difference.interval, figure);
        let verdict = if pair.kl_difference.is_significant() { "" } else { ", which may be chance" };
        lines.push(format!("KL of {first} minus {second}: {difference}{verdict}"));
    }
    if let Some(selection) = &report.selection {
        lines.push(format!("selected by calibration KL: {}", name(selection.selected)));
        lines.extend(selection.controls.iter().map(|&index| format!("larger, so only a control: {}", name(index))));
    }
    if report.gates.is_some() {
        lines.push(if report.passed { "gates: passed" } else { "gates: FAILED" }.into());
    }
    lines
}
