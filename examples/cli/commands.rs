//! Each command: from its flags to a result in both forms.

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use quantloom::affine::{Dtype, Fit, Format};
use quantloom::alloc::Solver;
use quantloom::calibrate::calibrate_fully;
use quantloom::metrics::Gates;
use quantloom::mtp::{self, Advice, Cycle};
use quantloom::plan::{CostTable, Method, Metric, Plan, Planned, Tuning};
use quantloom::publish::Verification;
use quantloom::score::{CandidateReport, Receipt, ScoreOptions, ScoreReport};
use quantloom::{Corpus, Head, Hub, Recipe, Runtime, Source, Target, Text, Trial, checkpoint, plots};
use serde_json::{Value, json};

use crate::args::{self, Command};
use crate::table::{size, table};
use crate::{plan_text, score_text};

pub type AnyError = Box<dyn std::error::Error>;

pub struct Outcome {
    pub lines: Vec<String>,
    pub json: Value,
    /// False if a gate or a check failed.
    pub passed: bool,
}

fn done(lines: Vec<String>, json: impl serde::Serialize) -> Result<Outcome, AnyError> {
    Ok(Outcome { lines, json: serde_json::to_value(json)?, passed: true })
}

pub fn run(command: &Command, runtime: &Runtime) -> Result<Outcome, AnyError> {
    match command {
        Command::Convert(args) => {
            let (source, recipe) = source_and_recipe(&args.recipe, runtime)?;
            let built = quantloom::convert(&source, &recipe, &args.output, args.force, runtime)?;
            done(plan_text::converted(&args.output, &built), built)
        }
        Command::Plan(args) => plan(args, runtime),
        Command::Calibrate(args) => calibrate(args, runtime),
        Command::Score(args) => score(args, runtime),
        Command::Graft(args) => {
            let grafted = quantloom::graft(&args.dir, &Hub::locate(&args.from, runtime)?, args.mtp_bits, runtime)?;
            let [head, all] = [grafted.mtp_bytes, grafted.bytes].map(size);
            let line = format!("grafted an MTP head of {head} onto {}, which now takes {all}", args.dir.display());
            done(vec![line], grafted)
        }
        Command::Inspect { path } => inspect(path),
        Command::Verify { dir, remote } => verify(match (remote, dir) {
            (Some(repository), _) => quantloom::verify_remote(repository, dir.as_deref())?,
            (None, dir) => quantloom::verify(dir.as_ref().ok_or("nothing to verify")?, runtime)?,
        }),
        Command::Card { dir, receipt } => {
            let results = quantloom::update_card(dir, receipt.as_deref())?.results;
            done(vec![format!("updated the card and the manifest of {}", dir.display())], json!({"results": results}))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut args::Cli::command(), "quantloom", &mut script);
            let script = String::from_utf8(script)?;
            done(script.lines().map(String::from).collect(), json!({"script": script}))
        }
    }
}

fn open(source: &Path, head: &Head, runtime: &Runtime) -> quantloom::Result<Source> {
    Source::open(Hub::locate(source, runtime)?, head, runtime)
}

fn calibrate(args: &args::Calibrate, runtime: &Runtime) -> Result<Outcome, AnyError> {
    let source = open(&args.source, &Head::Keep, runtime)?;
    let (text, tokens) = (args.corpus.calibration.as_deref(), args.corpus.tokens);
    let made = if args.full {
        let corpus = Corpus::spread(&source, text, tokens, Tuning::default().short_share, runtime)?;
        calibrate_fully(&source, &corpus, &args.output, runtime)?
    } else {
        let corpus = Corpus::leading(&source, text, tokens, runtime)?;
        quantloom::calibrate(&source, &corpus, args.sensitivity, &args.output, runtime)?
    };
    let line = format!("wrote {}: {} entries from {} tokens", args.output.display(), made.entries, made.tokens);
    done(vec![line], made)
}

fn verify(found: Verification) -> Result<Outcome, AnyError> {
    let mut lines = Vec::new();
    for (kind, findings) in [("checked", &found.checked), ("skipped", &found.skipped), ("problem", &found.problems)] {
        lines.extend(findings.iter().map(|finding| format!("{kind}: {finding}")));
    }
    let passed = found.problems.is_empty();
    lines.push(if passed { "verified" } else { "FAILED" }.into());
    let mut json = serde_json::to_value(&found)?;
    json["passed"] = passed.into();
    Ok(Outcome { lines, json, passed })
}

fn check_plot(path: &Path) -> Result<(), checkpoint::Error> {
    checkpoint::files::check_replaceable(path, "an SVG plot", || {
        checkpoint::files::read_text(path).is_ok_and(|text| text.starts_with("<svg"))
    })
}

/// A plot with nothing to show must not cost the result that it was to show.
fn write_plot(path: &Path, plot: Result<String, &str>, runtime: &Runtime) -> Result<(), checkpoint::Error> {
    match plot {
        Ok(plot) => return checkpoint::files::write_atomically(path, |out| out.write_all(plot.as_bytes())),
        Err(cause) => runtime.progress.note(&format!("{}: it was not written: {cause}", path.display())),
    }
    Ok(())
}

fn source_and_recipe(args: &args::RecipeArgs, runtime: &Runtime) -> Result<(Source, Recipe), AnyError> {
    let target = match (args.size, args.bpw, &args.plan) {
        (Some(bytes), ..) => Target::Size(bytes),
        (_, Some(bpw), _) => Target::BitsPerWeight(bpw),
        (.., Some(path)) => {
            let mut plan = Plan::read(path)?;
            plan.tensors.retain(|module, _| args.mtp_bits.is_none() || !mtp::is_head_tensor(module));
            Target::Plan(plan)
        }
        _ => Target::Uniform(Format::new(args.bits.unwrap_or(4), args.group.unwrap_or(64))?),
    };
    let recipe = Recipe {
        policy: args.policy.as_deref().map(quantloom::load_policy).transpose()?,
        floors_from: args.floors_from.clone(),
        max_read_bytes: args.max_read,
        imatrix: args.imatrix.clone(),
        calibration: args.corpus.calibration.clone(),
        tokens: args.corpus.tokens,
        method: args.method.map(|method| match method {
            args::Method::Stock => Method::Stock,
            args::Method::Fit => Method::Fit,
            args::Method::Compensated => Method::Compensated,
        }),
        dtype: args.dtype.map(|dtype| if matches!(dtype, args::Dtype::F16) { Dtype::F16 } else { Dtype::Bf16 }),
        fit: if args.fit == args::Fit::Classic { Fit::Classic } else { Fit::Best },
        context: args.context.get(),
        mtp_bits: args.mtp_bits.unwrap_or(mtp::DEFAULT_BITS),
        metric: if matches!(args.metric, args::Metric::Raw) { Metric::Raw } else { Metric::Best },
        solver: if matches!(args.solver, args::Solver::Greedy) { Solver::Greedy } else { Solver::Exact },
        costs: args.costs.as_deref().map(CostTable::read).transpose()?,
        sample_rows: args.sample_rows.get(),
        ..Recipe::new(target)
    };
    let head = match &args.mtp {
        Some(path) => Head::From(Hub::locate(path, runtime)?),
        None if args.no_mtp => Head::Drop,
        None => Head::Keep,
    };
    Ok((open(&args.source, &head, runtime)?, recipe))
}

fn plan(args: &args::Plan, runtime: &Runtime) -> Result<Outcome, AnyError> {
    let (source, mut recipe) = source_and_recipe(&args.recipe, runtime)?;
    // Naming the method asks for its costs even where the target leaves nothing to choose.
    if args.frontier || args.save_costs.is_some() || args.plot_kl.is_some() {
        recipe.method = recipe.method.or(Some(recipe.method()));
    }
    check_plan_outputs(args)?;
    let planned = quantloom::plan(&source, &recipe, runtime)?;
    write_plan_outputs(args, &planned, runtime)?;
    let mut lines = plan_text::plan(&planned.report);
    let mut json = serde_json::to_value(&planned.report)?;
    if args.frontier {
        lines.extend(plan_text::frontier(&planned.frontier, planned.report.cost_unit));
        json["frontier"] = json!(planned.frontier);
    }
    done(lines, json)
}

fn check_plan_outputs(args: &args::Plan) -> Result<(), checkpoint::Error> {
    if let Some(path) = &args.output {
        checkpoint::files::check_replaceable(path, "a plan", || Plan::read(path).is_ok())?;
    }
    if let Some(path) = &args.save_costs {
        checkpoint::files::check_replaceable(path, "a cost table", || CostTable::read(path).is_ok())?;
    }
    args.plot_bits.iter().chain(&args.plot_kl).try_for_each(|path| check_plot(path))
}

fn write_plan_outputs(args: &args::Plan, planned: &Planned, runtime: &Runtime) -> Result<(), AnyError> {
    if let Some(path) = &args.plot_kl {
        let ours = Vec::from_iter(planned.report.predicted_kl.map(|kl| ("this plan", planned.report.bytes, kl)));
        let missing = "no KL is predicted without calibration, or an imatrix from `calibrate --sensitivity`";
        write_plot(path, plots::kl_by_size(&planned.predicted_frontier(), &ours).ok_or(missing), runtime)?;
    }
    if let Some(path) = &args.plot_bits {
        write_plot(path, Ok(plots::bits_by_layer(&planned.report)), runtime)?;
    }
    if let Some(path) = &args.output {
        planned.plan.write(path)?;
    }
    if let (Some(path), Some(costs)) = (&args.save_costs, &planned.costs) {
        costs.write(path)?;
    }
    Ok(())
}

fn gates(args: &args::GateArgs, suite: bool) -> Option<Gates> {
    let limits = [args.max_kl, args.max_case_kl, args.max_ppl_ratio, args.max_case_ppl_ratio, args.min_top1];
    let apply = args.gates || (suite && !args.no_gates) || limits.iter().any(Option::is_some);
    let default = Gates::default();
    apply.then(|| Gates {
        kl: args.max_kl.unwrap_or(default.kl),
        case_kl: args.max_case_kl.unwrap_or(default.case_kl),
        ppl_ratio: args.max_ppl_ratio.unwrap_or(default.ppl_ratio),
        case_ppl_ratio: args.max_case_ppl_ratio.unwrap_or(default.case_ppl_ratio),
        top1: args.min_top1.unwrap_or(default.top1),
    })
}

fn score_anew(
    args: &args::Score,
    source: &Source,
    candidates: &[Source],
    runtime: &Runtime,
) -> Result<ScoreReport, AnyError> {
    let path = args.text.as_ref().or(args.suite.as_ref()).ok_or("nothing to score on")?;
    let trial = match args.text {
        Some(_) => Trial::read_text(&Text::of(source)?, path, args.windows.get(), args.length, runtime)?,
        None => Trial::read_suite(&Text::of(source)?, path, runtime)?,
    };
    if let Some(path) = &args.receipt {
        checkpoint::files::check_replaceable(path, "a receipt", || Receipt::read(path).is_ok())?;
    }
    let gates = gates(&args.gates, args.suite.is_some());
    let options =
        ScoreOptions { gates, reference: args.reference.clone(), save_reference: args.save_reference.clone() };
    let report = quantloom::score(source, candidates, &trial, &options, runtime)?;
    if let Some(receipt) = &args.receipt {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Receipt::new(source, candidates, &trial, &name, &report)?.write(receipt)?;
    }
    Ok(report)
}

fn score(args: &args::Score, runtime: &Runtime) -> Result<Outcome, AnyError> {
    args.plot_kl.as_deref().map(check_plot).transpose()?;
    let open = |path: &PathBuf| open(path, &Head::Keep, runtime);
    let source = open(&args.source)?;
    let candidates = args.candidates.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let (report, differences) = match &args.replay {
        Some(path) => {
            let (report, differences) = Receipt::read(path)?.replay(&source, &candidates, runtime)?;
            (report, Some(differences))
        }
        None => (score_anew(args, &source, &candidates, runtime)?, None),
    };
    if let Some(path) = &args.plot_kl {
        write_plot(path, score_plot(&report, &candidates).ok_or("every KL is zero"), runtime)?;
    }

    let advice = report.candidates.iter().map(|candidate| advise(candidate, &args.cycles));
    let advice = advice.collect::<Result<Vec<_>, _>>()?;
    if !args.cycles.is_empty() && advice.iter().all(Option::is_none) {
        let note = "no draft depth is advised: that takes a build with an MTP head, and two or more --cycles";
        runtime.progress.note(note);
    }
    let mut outcome = done(score_text::score(&report, &advice), &report)?;
    for (index, advice) in advice.iter().enumerate().filter(|(_, advice)| advice.is_some()) {
        outcome.json["candidates"][index]["draft_depth"] = json!(advice);
    }
    outcome.passed = report.passed;
    if let Some(differences) = differences {
        outcome.passed = differences.is_empty();
        outcome.lines.extend(differences.iter().map(|difference| format!("differs: {difference}")));
        outcome.lines.push(if outcome.passed { "replay: the receipt holds" } else { "replay: FAILED" }.into());
        outcome.json["replay_differences"] = differences.into();
    }
    Ok(outcome)
}

fn score_plot(report: &ScoreReport, candidates: &[Source]) -> Option<String> {
    let mut points = Vec::new();
    for (found, candidate) in report.candidates.iter().zip(candidates) {
        let name = candidate.path().file_name().and_then(|name| name.to_str()).unwrap_or("build");
        points.push((name, found.bytes, found.summary.kl));
    }
    plots::kl_by_size(&[], &points)
}

/// The best draft depth, if there are acceptance rates and at least two speeds to compare.
fn advise(candidate: &CandidateReport, cycles_per_second: &[f64]) -> Result<Option<Advice>, AnyError> {
    let rates: Vec<f64> = candidate.mtp_acceptance.iter().flatten().map_while(|acceptance| acceptance.rate).collect();
    let cycles: Vec<_> = cycles_per_second.iter().take(rates.len() + 1).copied().map(Cycle::single_run).collect();
    Ok(if cycles.len() > 1 { Some(mtp::advise(&rates, &cycles)?) } else { None })
}

fn inspect(path: &Path) -> Result<Outcome, AnyError> {
    let found = quantloom::inspect(path)?;
    let mut lines =
        vec![format!("{}: {}, {} in {} file(s)", path.display(), found.kind, size(found.bytes), found.files)];
    for (name, value) in &found.facts {
        let shown = match value {
            Value::Null => continue,
            Value::String(text) => text.clone(),
            Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
            other => other.to_string(),
        };
        lines.push(format!("  {}: {shown}", name.replace('_', " ")));
    }
    let mut types = Vec::new();
    for (name, count) in &found.types {
        types.push(vec![name.clone(), count.tensors.to_string(), count.parameters.to_string()]);
    }
    lines.extend(table(&["type", "tensors", "parameters"], types));
    lines.extend(found.problems.iter().map(|problem| format!("problem: {problem}")));
    done(lines, found)
}
