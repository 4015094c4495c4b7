//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

#[derive(Parser)]
#[command(name = "quantloom", version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON document instead of text
    #[arg(long, global = true, help_heading = "Common")]
    pub json: bool,
    /// Threads to use [default: all]
    #[arg(long, global = true, value_name = "N", help_heading = "Common")]
    pub threads: Option<NonZeroUsize>,
    /// The most memory to use, such as 8GiB [default: three quarters of what is free]
    #[arg(long, global = true, value_name = "SIZE", value_parser = size, help_heading = "Common")]
    pub max_memory: Option<u64>,
    /// How often convert and calibrate save their progress, to go on from after a kill
    #[arg(long, global = true, value_name = "SECONDS", default_value = "120", help_heading = "Common")]
    pub save_every: u64,
}

#[derive(Subcommand)]
pub enum Command {
    /// Convert a GGUF or safetensors model to an MLX folder
    #[command(
        after_help = "Example:\n  quantloom convert model-00001-of-00003.gguf -o out --size 47GB --imatrix imatrix.gguf"
    )]
    Convert(Convert),
    /// Show how a budget would be spent, without converting
    #[command(
        after_help = "Example:\n  quantloom plan model.gguf --bpw 3.5 --imatrix imatrix.gguf --frontier -o plan.json"
    )]
    Plan(Plan),
    /// Run text through a model and write an importance matrix, or a whole calibration
    #[command(
        after_help = "Examples:\n  quantloom calibrate model.gguf --sensitivity -o imatrix.gguf\n  quantloom calibrate model.gguf --full -o calibration.safetensors"
    )]
    Calibrate(Calibrate),
    /// Measure how far builds are from their source
    #[command(after_help = "Example:\n  quantloom score model.gguf out-3bit out-4bit --text heldout.txt")]
    Score(Score),
    /// Add an MTP head to an MLX build
    #[command(after_help = "Example:\n  quantloom graft out --from mtp-model.gguf")]
    Graft(Graft),
    /// Describe a GGUF, an imatrix, a safetensors folder or an MLX build
    #[command(after_help = "Example:\n  quantloom inspect out")]
    Inspect {
        /// The file or folder
        path: PathBuf,
    },
    /// Check that a build is whole and consistent, here or on the hub
    #[command(after_help = "Examples:\n  quantloom verify out\n  quantloom verify out --remote ORG/NAME@main")]
    Verify {
        /// The MLX build, from any tool
        #[arg(required_unless_present = "remote")]
        dir: Option<PathBuf>,
        /// Compare this published repository with the manifest: DIR's, or without DIR its own
        #[arg(long, value_name = "ORG/NAME@REVISION")]
        remote: Option<quantloom::Repository>,
    },
    /// Add measured results to a build's model card, or record your edits to it in the manifest
    #[command(after_help = "Example:\n  quantloom card out --receipt score.json")]
    Card {
        /// The build
        dir: PathBuf,
        /// What `quantloom score --receipt` wrote
        #[arg(long, value_name = "FILE")]
        receipt: Option<PathBuf>,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  quantloom completions zsh > ~/.zfunc/_quantloom")]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Convert {
    #[command(flatten)]
    pub recipe: RecipeArgs,
    /// The folder to create
    #[arg(short, long, value_name = "DIR", help_heading = None)]
    pub output: PathBuf,
    /// Replace the MLX build that is in that folder
    #[arg(long, help_heading = None)]
    pub force: bool,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub recipe: RecipeArgs,
    /// Write the plan, for --plan
    #[arg(short, long, value_name = "FILE", help_heading = None)]
    pub output: Option<PathBuf>,
    /// Write the cost table, for --costs
    #[arg(long, value_name = "FILE", help_heading = None)]
    pub save_costs: Option<PathBuf>,
    /// Also show the predicted error at every other size
    #[arg(long, group = "target", help_heading = None)]
    pub frontier: bool,
    /// Draw the bits by layer and role
    #[arg(long, value_name = "FILE.svg", help_heading = None)]
    pub plot_bits: Option<PathBuf>,
    /// Draw the predicted KL against size
    #[arg(long, value_name = "FILE.svg", help_heading = None)]
    pub plot_kl: Option<PathBuf>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).multiple(true)), group(ArgGroup::new("budget")))]
pub struct RecipeArgs {
    /// A GGUF (any shard, or their folder), a safetensors folder, or a hub id: ORG/NAME, with any @REVISION and :FILE.gguf
    pub source: PathBuf,
    /// The most that the weight files may take, MTP head included, such as 47GB (decimal) or 44GiB
    #[arg(long, value_parser = size, groups = ["target", "budget"], help_heading = "Target")]
    pub size: Option<u64>,
    /// The most bits per weight of the trunk
    #[arg(long, value_parser = positive, groups = ["target", "budget"], help_heading = "Target")]
    pub bpw: Option<f64>,
    /// The same bits everywhere; routers keep 8
    #[arg(long, value_parser = bits, group = "target", conflicts_with_all = ["size", "bpw"], help_heading = "Target")]
    pub bits: Option<usize>,
    /// The group size for --bits: 32, 64 or 128 [default: 64]
    #[arg(long, value_parser = group, conflicts_with_all = ["size", "bpw", "plan"], help_heading = "Target")]
    pub group: Option<usize>,
    /// A policy file or a built-in one, alone or as constraints on a budget
    #[arg(long, value_name = "NAME_OR_FILE", group = "target", help_heading = "Target")]
    pub policy: Option<PathBuf>,
    /// A plan that `quantloom plan -o` wrote
    #[arg(long, value_name = "FILE", group = "target", help_heading = "Target")]
    #[arg(conflicts_with_all = ["size", "bpw", "bits", "policy", "floors_from"])]
    pub plan: Option<PathBuf>,
    /// Give each tensor at least the bits that it has in this GGUF; repeatable
    #[arg(long, value_name = "GGUF", help_heading = "Target")]
    pub floors_from: Vec<PathBuf>,
    /// The most bytes that decoding one token may read
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "budget", help_heading = "Target")]
    pub max_read: Option<u64>,
    /// The tokens of context that the memory estimate assumes
    #[arg(long, value_name = "TOKENS", default_value = "8192", help_heading = "Target")]
    pub context: NonZeroUsize,

    /// An importance matrix from llama.cpp or `quantloom calibrate`
    #[arg(long, value_name = "FILE", help_heading = "Rounding")]
    pub imatrix: Option<PathBuf>,
    #[command(flatten)]
    pub corpus: CorpusArgs,
    /// How to round [default: compensated, or fit with only an --imatrix that has no sensitivities]
    #[arg(long, ignore_case = true, help_heading = "Rounding")]
    pub method: Option<Method>,
    /// How a fit searches; `classic` also makes fit the method
    #[arg(long, ignore_case = true, default_value = "best", help_heading = "Rounding")]
    pub fit: Fit,
    /// The type of scales and floats [default: bf16]
    #[arg(long, ignore_case = true, help_heading = "Rounding")]
    pub dtype: Option<Dtype>,

    /// Take the MTP head from this file
    #[arg(long, value_name = "FILE", help_heading = "MTP head")]
    pub mtp: Option<PathBuf>,
    /// Leave the MTP head out
    #[arg(long, conflicts_with_all = ["mtp", "mtp_bits"], help_heading = "MTP head")]
    pub no_mtp: bool,
    /// The head's bits [default: the plan's, or 4]
    #[arg(long, value_name = "BITS", value_parser = bits, help_heading = "MTP head")]
    pub mtp_bits: Option<usize>,

    /// What the solver minimises
    #[arg(long, ignore_case = true, default_value = "best", help_heading = "Experiments")]
    pub metric: Metric,
    /// How it searches
    #[arg(long, ignore_case = true, default_value = "exact", help_heading = "Experiments")]
    pub solver: Solver,
    /// A cost table that `quantloom plan --save-costs` wrote
    #[arg(long, value_name = "FILE", conflicts_with = "metric", help_heading = "Experiments")]
    pub costs: Option<PathBuf>,
    /// The rows per tensor that costs are estimated from
    #[arg(long, value_name = "N", default_value = "64", help_heading = "Experiments")]
    pub sample_rows: NonZeroUsize,
}

#[derive(Args)]
pub struct CorpusArgs {
    /// Plain text, chats or a suite to calibrate on, or what `calibrate --full` saved [default: built-in text]
    #[arg(long, value_name = "TEXT", help_heading = "Calibration")]
    pub calibration: Option<PathBuf>,
    /// Tokens to calibrate on [default: 32768, or up to 65536 for a small model, or enough to show each expert 2048]
    #[arg(long, value_name = "N", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(32..=1 << 24), help_heading = "Calibration")]
    pub tokens: Option<usize>,
}

#[derive(Args)]
pub struct Calibrate {
    /// A GGUF (any shard, or their folder), a safetensors folder, or a hub id: ORG/NAME, with any @REVISION and :FILE.gguf
    pub source: PathBuf,
    /// The imatrix to write, or with --full the calibration
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Also run the backward sweep, so that `plan --imatrix` predicts KL
    #[arg(long)]
    pub sensitivity: bool,
    /// Save everything that convert would learn from the text, for its --calibration, in place of an imatrix
    #[arg(long)]
    pub full: bool,
    #[command(flatten)]
    pub corpus: CorpusArgs,
}

#[derive(Args)]
#[command(group(ArgGroup::new("trial").required(true)))]
pub struct Score {
    /// The true model
    pub source: PathBuf,
    /// Builds of it: MLX folders, GGUFs or safetensors folders
    #[arg(required = true)]
    pub candidates: Vec<PathBuf>,
    /// Score every position of the first windows of this text
    #[arg(long, value_name = "FILE", group = "trial")]
    pub text: Option<PathBuf>,
    /// How many windows
    #[arg(long, default_value = "8", conflicts_with = "suite")]
    pub windows: NonZeroUsize,
    /// Tokens per window
    #[arg(long, default_value = "512", conflicts_with = "suite", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(2..))]
    pub length: usize,
    /// Score the targets of a suite; `builtin` is an English and German one
    #[arg(long, value_name = "FILE", group = "trial")]
    pub suite: Option<PathBuf>,
    /// Score a receipt's tokens again under its gates, and fail if the figures differ
    #[arg(long, value_name = "RECEIPT", group = "trial")]
    #[arg(conflicts_with_all = ["windows", "length", "receipt", "reference", "save_reference", "GateArgs"])]
    pub replay: Option<PathBuf>,
    /// Write a receipt: the models' hashes, the exact tokens and text, and all figures
    #[arg(long, value_name = "FILE")]
    pub receipt: Option<PathBuf>,
    /// Draw the candidates' KL against their size
    #[arg(long, value_name = "FILE.svg")]
    pub plot_kl: Option<PathBuf>,
    /// Save the source's final states, for --reference
    #[arg(long, value_name = "FILE")]
    pub save_reference: Option<PathBuf>,
    /// Use saved states in place of running the source
    #[arg(long, value_name = "FILE")]
    pub reference: Option<PathBuf>,
    /// A runtime's cycles per second at verify widths 1, 2, ..., to recommend an MTP draft depth
    #[arg(long, value_name = "RATES", value_delimiter = ',', value_parser = positive)]
    pub cycles: Vec<f64>,
    #[command(flatten)]
    pub gates: GateArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Gates (on for suites, and whenever a limit is given)")]
pub struct GateArgs {
    /// Apply the gates to a text
    #[arg(long)]
    pub gates: bool,
    /// Do not apply them to a suite
    #[arg(long, conflicts_with_all = ["gates", "max_kl", "max_case_kl", "max_ppl_ratio", "max_case_ppl_ratio", "min_top1"])]
    pub no_gates: bool,
    /// The most mean KL [default: 0.15]
    #[arg(long, value_name = "KL", value_parser = positive)]
    pub max_kl: Option<f64>,
    /// The most mean KL of any case [default: 0.30]
    #[arg(long, value_name = "KL", value_parser = positive)]
    pub max_case_kl: Option<f64>,
    /// The most perplexity ratio [default: 1.10]
    #[arg(long, value_name = "RATIO", value_parser = positive)]
    pub max_ppl_ratio: Option<f64>,
    /// The most perplexity ratio of any case [default: 1.25]
    #[arg(long, value_name = "RATIO", value_parser = positive)]
    pub max_case_ppl_ratio: Option<f64>,
    /// The least top-1 agreement, such as 0.8 or 80% [default: 80%]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub min_top1: Option<f64>,
}

#[derive(Args)]
pub struct Graft {
    /// The MLX build
    pub dir: PathBuf,
    /// A GGUF or safetensors folder that holds the head
    #[arg(long, value_name = "SOURCE")]
    pub from: PathBuf,
    /// The head's bits
    #[arg(long, value_name = "BITS", value_parser = bits, default_value_t = quantloom::mtp::DEFAULT_BITS)]
    pub mtp_bits: usize,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Method {
    /// MLX's own rounding
    Stock,
    /// Each group's scale and bias by weighted least squares
    Fit,
    /// Error feedback under Hessians from calibration
    Compensated,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Fit {
    /// From many starts
    Best,
    /// Eight Lloyd steps from stock, on the moments of the inputs
    Classic,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16", alias = "fp16")]
    F16,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Metric {
    /// Predicted KL, or without measured sensitivity, relative error weighed by role
    Best,
    /// The imatrix's squared error, with no protection of any tensor
    Raw,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Solver {
    Exact,
    Greedy,
}

fn size(text: &str) -> Result<u64, String> {
    let parsed = text.trim().parse::<ByteSize>().ok().map(|size| size.0).filter(|&bytes| bytes > 0);
    parsed.ok_or_else(|| "write a size with a decimal point and no separators, such as 47GB, 1.5 GiB or 500000".into())
}

fn positive(text: &str) -> Result<f64, String> {
    let parsed = text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    parsed.ok_or_else(|| "write a positive number with a decimal point, such as 3.5".into())
}

fn share(text: &str) -> Result<f64, String> {
    let (digits, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |digits| (digits, 100.0));
    let parsed =
        digits.trim().parse::<f64>().ok().map(|number| number / whole).filter(|share| (0.0..=1.0).contains(share));
    parsed.ok_or_else(|| "write a share from 0 to 1, or a percentage such as 80%".into())
}

fn one_of(text: &str, allowed: &[usize]) -> Result<usize, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|number| allowed.contains(number))
        .ok_or_else(|| format!("MLX has only {allowed:?}"))
}

fn bits(text: &str) -> Result<usize, String> {
    one_of(text, &quantloom::affine::Format::BITS)
}

fn group(text: &str) -> Result<usize, String> {
    one_of(text, &quantloom::affine::Format::GROUPS)
}
