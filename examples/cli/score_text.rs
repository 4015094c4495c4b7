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

fn summary(summary: &Summary) -> String {
    let error = summary.kl_standard_error.map(|error| format!(" ± {}", figure(error))).unwrap_or_default();
    let [kl, median, p99, max] = [summary.kl, summary.kl_median, summary.kl_p99, summary.kl_max].map(figure);
    let mut text = format!(
        "  KL          {kl}{error}{}; median {median}, 99th percentile {p99}, largest {max}\n",
        interval(summary.kl_interval, figure)
    );
    text += &format!("  top-1       {}{}", percent(summary.top1), interval(summary.top1_interval, percent));
    text.extend(summary.near_ties.map(|[a, b]| {
        format!("; the source's margin was under 0.1 in {} of the misses, under 0.5 in {}", percent(a), percent(b))
    }));
    let Some(p) = &summary.perplexity else { return text + "\n" };
    let [by_token, by_window] = [p.paired_by_token.p, p.paired_by_window.p].map(|p| p.map_or("unknown".into(), figure));
    text += &format!("\n  perplexity  {:.4} against {:.4}, ratio {:.4}", p.ppl_candidate, p.ppl_reference, p.ppl_ratio);
    text += &format!(
        "{}; paired t-test p = {by_token} by token, {by_window} by window\n",
        interval(p.ppl_ratio_interval, figure)
    );
    text + &format!(
        "  log p       RMSE {}, largest difference {}\n",
        figure(p.log_probability_rmse),
        figure(p.log_probability_max)
    )
}

fn candidate(report: &CandidateReport, advice: Option<&Advice>) -> String {
    let mut text = format!(
        "{}: a trunk of {}, {:.3} bits per weight, {} positions\n",
        report.name,
        size(report.bytes),
        report.bpw,
        report.summary.positions
    );
    text += &summary(&report.summary);
    if report.perplexity_is_blind {
        text += "  Perplexity sees no difference between this build and the source, but KL does.\n";
    }
    text.extend(report.mtp_acceptance.as_ref().map(|rates| format!("  MTP drafts  {}\n", acceptance(rates))));
    if let Some(Advice { depth, depths }) = advice {
        let speeds: Vec<_> = depths.iter().map(|at| format!("{:.1}", at.tokens_per_second)).collect();
        text += &format!(
            "  draft {depth} deep, for a gain of {:.2} (tokens a second from depth 0: {})\n",
            depths[*depth].gain,
            speeds.join(", ")
        );
    }
    let row = |name: String, positions: usize, kl, top1, ratio: Option<f64>| {
        vec![name, positions.to_string(), figure(kl), percent(top1), ratio.map(figure).unwrap_or_default()]
    };
    let splits = report
        .splits
        .iter()
        .filter(|_| report.splits.len() > 1)
        .map(|(name, summary)| (format!("  all {name}"), summary));
    let groups = report.languages.iter().map(|(name, summary)| (format!("  all {name}"), summary)).chain(splits);
    let groups =
        groups.map(|(name, s)| row(name, s.positions, s.kl, s.top1, s.perplexity.as_ref().map(|p| p.ppl_ratio)));
    let cases = report
        .cases
        .iter()
        .map(|case| row(format!("  {}", case.id), case.positions, case.kl, case.top1, case.ppl_ratio));
    text += &table(&["", "positions", "KL", "top-1", "perplexity ratio"], cases.chain(groups));
    text.extend(
        report
            .failures
            .iter()
            .map(|f| format!("  gate failed: {} of {} is {}, limit {}\n", f.gate, f.scope, figure(f.value), f.limit)),
    );
    if !report.failures.is_empty() && report.splits.len() > 1 {
        text += "  (gates leave out the calibration cases of each language that has heldout ones)\n";
    }
    text + "\n"
}

pub fn score(report: &ScoreReport, advice: &[Option<Advice>]) -> String {
    let name = |index: usize| report.candidates[index].name.as_str();
    let mut text: String =
        report.candidates.iter().zip(advice).map(|(report, advice)| candidate(report, advice.as_ref())).collect();
    text.extend(
        report.source_mtp_acceptance.as_ref().map(|rates| format!("the source's MTP drafts: {}\n", acceptance(rates))),
    );
    for pair in &report.pairs {
        let ([first, second], difference) = (pair.candidates.map(name), pair.kl_difference);
        let verdict = if difference.is_significant() { "" } else { ", which may be chance" };
        text += &format!(
            "KL of {first} minus {second}: {}{}{verdict}\n",
            figure(difference.mean),
            interval(difference.interval, figure)
        );
    }
    if let Some(selection) = &report.selection {
        text += &format!("selected by calibration KL: {}\n", name(selection.selected));
        text.extend(selection.controls.iter().map(|&index| format!("larger, so only a control: {}\n", name(index))));
    }
    text.extend(report.gates.map(|_| if report.passed { "gates: passed\n" } else { "gates: FAILED\n" }));
    text
}
