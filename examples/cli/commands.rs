//! Each command: from its flags to a result in both forms.

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use quantloom::affine::{Dtype, Fit, Format};
use quantloom::alloc::Solver;
use quantloom::metrics::Gates;
use quantloom::mtp::{self, Cycle};
use quantloom::{
    Corpus, CostTable, Head, Hub, Method, Metric, Plan, Receipt, Recipe, Runtime, ScoreOptions, ScoreReport, Source,
    Target, Text, Trial, Verification, checkpoint, plots,
};
use serde_json::{Value, json};

use crate::args::{self, Command};
use crate::table::{size, table};
use crate::{AnyError, plan_text, score_text};

pub struct Outcome {
    pub text: String,
    pub json: Value,
    /// False if a gate or a check failed.
    pub passed: bool,
}

fn done(text: String, json: impl serde::Serialize) -> Result<Outcome, AnyError> {
    Ok(Outcome { text, json: serde_json::to_value(json)?, passed: true })
}

pub fn run(command: &Command, runtime: &Runtime) -> Result<Outcome, AnyError> {
    match command {
        Command::Convert(args) => {
            let (source, recipe) = source_and_recipe(&args.recipe, runtime)?;
            let built = quantloom::convert(&source, &recipe, &args.output, args.force, runtime)?;
            done(plan_text::converted(&args.output, &built), built)
        }
        Command::Plan(args) => plan(args, runtime),
        Command::Calibrate(args) => {
            let source = open(&args.source, &Head::Keep, runtime)?;
            let corpus = Corpus::leading(&source, args.corpus.calibration.as_deref(), args.corpus.tokens, runtime)?;
            let made = quantloom::calibrate(&source, &corpus, args.sensitivity, &args.output, runtime)?;
            done(
                format!("wrote {}: {} entries from {} tokens\n", args.output.display(), made.entries, made.tokens),
                made,
            )
        }
        Command::Score(args) => score(args, runtime),
        Command::Graft(args) => {
            let grafted = quantloom::graft(&args.dir, &Hub::locate(&args.from, runtime)?, args.mtp_bits, runtime)?;
            let (head, all) = (size(grafted.mtp_bytes), size(grafted.bytes));
            done(format!("grafted an MTP head of {head} onto {}, which now takes {all}\n", args.dir.display()), grafted)
        }
        Command::Inspect { path } => inspect(path),
        Command::Verify { dir, remote } => verify(match (remote, dir) {
            (Some(repository), _) => quantloom::verify_remote(repository, dir.as_deref())?,
            (None, dir) => quantloom::verify(dir.as_ref().ok_or("nothing to verify")?, runtime)?,
        }),
        Command::Card { dir, receipt } => {
            let results = quantloom::update_card(dir, receipt.as_deref())?.results;
            done(format!("updated the card and the manifest of {}\n", dir.display()), json!({"results": results}))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut args::Cli::command(), "quantloom", &mut script);
            let script = String::from_utf8(script)?;
            done(script.clone(), json!({"script": script}))
        }
    }
}

fn open(source: &Path, head: &Head, runtime: &Runtime) -> quantloom::Result<Source> {
    Source::open(Hub::locate(source, runtime)?, head, runtime)
}

fn verify(found: Verification) -> Result<Outcome, AnyError> {
    let lines = [("checked", &found.checked), ("skipped", &found.skipped), ("problem", &found.problems)];
    let text: String =
        lines.iter().flat_map(|(kind, lines)| lines.iter().map(move |line| format!("{kind}: {line}\n"))).collect();
    let (passed, mut json) = (found.problems.is_empty(), serde_json::to_value(&found)?);
    json["passed"] = passed.into();
    Ok(Outcome { text: text + if passed { "verified\n" } else { "FAILED\n" }, json, passed })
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
    let head = args
        .mtp
        .as_deref()
        .map(|path| Hub::locate(path, runtime))
        .transpose()?
        .map_or(if args.no_mtp { Head::Drop } else { Head::Keep }, Head::From);
    Ok((open(&args.source, &head, runtime)?, recipe))
}

fn plan(args: &args::Plan, runtime: &Runtime) -> Result<Outcome, AnyError> {
    let (source, mut recipe) = source_and_recipe(&args.recipe, runtime)?;
    // Naming the method asks for its costs even where the target leaves nothing to choose.
    recipe.method = recipe
        .method
        .or((args.frontier || args.save_costs.is_some() || args.plot_kl.is_some()).then(|| recipe.method()));
    if let Some(path) = &args.output {
        checkpoint::files::check_replaceable(path, "a plan", || Plan::read(path).is_ok())?;
    }
    if let Some(path) = &args.save_costs {
        checkpoint::files::check_replaceable(path, "a cost table", || CostTable::read(path).is_ok())?;
    }
    args.plot_bits.iter().chain(&args.plot_kl).try_for_each(|path| check_plot(path))?;
    let planned = quantloom::plan(&source, &recipe, runtime)?;
    if let Some(path) = &args.plot_kl {
        let ours = Vec::from_iter(planned.report.predicted_kl.map(|kl| ("this plan", planned.report.bytes, kl)));
        let missing = "no KL is predicted without calibration, or an imatrix from `calibrate --sensitivity`";
        write_plot(path, plots::kl_by_size(&planned.predicted_frontier(), &ours).ok_or(missing), runtime)?;
    }
    args.plot_bits.iter().try_for_each(|path| write_plot(path, Ok(plots::bits_by_layer(&planned.report)), runtime))?;
    args.output.iter().try_for_each(|path| planned.plan.write(path))?;
    args.save_costs.iter().zip(&planned.costs).try_for_each(|(path, costs)| costs.write(path))?;
    let (mut text, mut json) = (plan_text::plan(&planned.report), serde_json::to_value(&planned.report)?);
    if args.frontier {
        text += &plan_text::frontier(&planned.frontier, planned.report.cost_unit);
        json["frontier"] = json!(planned.frontier);
    }
    done(text, json)
}

fn gates(args: &args::GateArgs, suite: bool) -> Option<Gates> {
    let (default, limits) =
        (Gates::default(), [args.max_kl, args.max_case_kl, args.max_ppl_ratio, args.max_case_ppl_ratio, args.min_top1]);
    (args.gates || (suite && !args.no_gates) || limits.iter().any(Option::is_some)).then(|| Gates {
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
        Some(_) => Trial::of_text(&Text::of(source)?, path, args.windows.get(), args.length)?,
        None => Trial::of_suite(&Text::of(source)?, &quantloom::load_suite(path)?)?,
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
    let (source, candidates) = (open(&args.source)?, args.candidates.iter().map(open).collect::<Result<Vec<_>, _>>()?);
    let (report, differences) = match &args.replay {
        Some(path) => {
            Receipt::read(path)?.replay(&source, &candidates, runtime).map(|(report, found)| (report, Some(found)))?
        }
        None => (score_anew(args, &source, &candidates, runtime)?, None),
    };
    if let Some(path) = &args.plot_kl {
        let names = candidates.iter().map(|candidate| candidate.path().file_name().and_then(|name| name.to_str()));
        let points = report
            .candidates
            .iter()
            .zip(names)
            .map(|(found, name)| (name.unwrap_or("build"), found.bytes, found.summary.kl));
        write_plot(path, plots::kl_by_size(&[], &points.collect::<Vec<_>>()).ok_or("every KL is zero"), runtime)?;
    }

    let advise = |candidate: &quantloom::CandidateReport| {
        let rates: Vec<f64> =
            candidate.mtp_acceptance.iter().flatten().map_while(|acceptance| acceptance.rate).collect();
        let cycles: Vec<Cycle> = args.cycles.iter().take(rates.len() + 1).copied().map(Cycle::single_run).collect();
        (cycles.len() > 1).then(|| mtp::advise(&rates, &cycles)).transpose()
    };
    let (advice, mut json) =
        (report.candidates.iter().map(advise).collect::<Result<Vec<_>, _>>()?, serde_json::to_value(&report)?);
    if !args.cycles.is_empty() && advice.iter().all(Option::is_none) {
        runtime
            .progress
            .note("no draft depth is advised: that takes a build with an MTP head, and two or more --cycles");
    }
    for (index, advice) in advice.iter().enumerate().filter(|(_, advice)| advice.is_some()) {
        json["candidates"][index]["draft_depth"] = json!(advice);
    }
    let (mut text, mut passed) = (score_text::score(&report, &advice), report.passed);
    if let Some(differences) = differences {
        text.extend(differences.iter().map(|difference| format!("differs: {difference}\n")));
        passed = differences.is_empty();
        text += if passed { "replay: the receipt holds\n" } else { "replay: FAILED\n" };
        json["replay_differences"] = differences.into();
    }
    Ok(Outcome { text, json, passed })
}

fn inspect(path: &Path) -> Result<Outcome, AnyError> {
    let found = quantloom::inspect(path)?;
    let shown = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    };
    let mut text = format!("{}: {}, {} in {} file(s)\n", path.display(), found.kind, size(found.bytes), found.files);
    text.extend(
        found
            .facts
            .iter()
            .filter(|fact| !fact.1.is_null())
            .map(|(name, value)| format!("  {}: {}\n", name.replace('_', " "), shown(value))),
    );
    let types = found
        .types
        .iter()
        .map(|(name, count)| vec![name.clone(), count.tensors.to_string(), count.parameters.to_string()]);
    text += &table(&["type", "tensors", "parameters"], types);
    text.extend(found.problems.iter().map(|problem| format!("problem: {problem}\n")));
    done(text, found)
}
