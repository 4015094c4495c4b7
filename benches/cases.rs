//! Each crate's hot calls, on small and large inputs. Both benchmarks run this list.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;

use ndarray::Array2;
use quantloom::affine::{self, Compensator, Dtype, Effort, Format};
use quantloom::alloc::{Budget, Choice, Item, Problem, Solver};
use quantloom::arch::{self, Attention, Model, Weights};
use quantloom::checkpoint::{self, Layout, Reader, Spec, Staging};
use quantloom::forward::{Batch, Carry, Runner};
use quantloom::gguf::Kind;
use quantloom::imatrix::{Hessian, Importance};
use quantloom::metrics::Comparison;
use quantloom::mtp;
use rayon::prelude::*;
use serde_json::{Value, json};

/// What one run of a case does.
#[derive(Clone, Copy)]
pub enum Work {
    /// It reads or writes this many f32 values, so copying memory bounds it.
    Values(usize),
    /// It makes this many multiplications, each with its addition, in matrix products.
    Products(usize),
    /// Neither bounds it.
    Call,
}

pub struct Case {
    pub name: String,
    pub work: Work,
    pub run: Box<dyn Fn() + Send + Sync>,
}

fn case<T>(name: impl Into<String>, work: Work, run: impl Fn() -> T + Send + Sync + 'static) -> Case {
    Case { name: name.into(), work, run: Box::new(move || drop(black_box(run()))) }
}

/// A call that works on one thread, made on many bands at once as the pipeline makes it.
fn banded<T>(name: impl Into<String>, values: usize, run: impl Fn(&mut [f32]) -> T + Send + Sync + 'static) -> Case {
    const BANDS: usize = 256;
    case(name, Work::Values(BANDS * values), move || {
        let bands = (0..BANDS).into_par_iter().with_min_len(BANDS.div_ceil(rayon::current_num_threads()));
        bands.for_each_init(|| vec![0.0; values], |out, _| drop(black_box(run(black_box(out)))));
    })
}

fn bell(seed: u64, shape: (usize, usize)) -> Arc<Array2<f32>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array2::from_shape_simple_fn(shape, || (0..3).map(|_| rng.f32() - 0.5).sum()).into()
}

fn format(bits: usize, group: usize) -> Format {
    Format::new(bits, group).expect("MLX has it")
}

/// Made one crate at a time, so that only its inputs are in memory.
pub fn all() -> impl Iterator<Item = Case> {
    [gguf, checkpoint, affine, imatrix, alloc, metrics, descriptions, forward].into_iter().flat_map(|cases| cases())
}

const BAND: usize = 128 << 10;

fn gguf() -> Vec<Case> {
    let decode = |kind: Kind| {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..kind.bytes(BAND)).map(|_| rng.u8(32..64)).collect();
        banded(format!("gguf: decode {}", kind.name()), BAND, move |out| kind.decode(&bytes, out))
    };
    [Kind::BF16, Kind::F16, Kind::Q8_0, Kind::Q4_K, Kind::Q6_K, Kind::IQ2_XS, Kind::MXFP4].map(decode).into()
}

fn checkpoint() -> Vec<Case> {
    let (folder, specs) = (tempfile::tempdir().unwrap(), vec![Spec::new("w", checkpoint::Dtype::BF16, &[BAND])]);
    let staging = Staging::begin(&folder.path().join("model"), false, &[]).unwrap();
    let shards = staging.shards(&Layout::new(specs, Layout::SHARD_BYTES)).unwrap();
    shards.write("w", 0, &vec![0x3f80u16; BAND]).unwrap();
    staging.commit(shards).unwrap();
    let reader = Reader::open(folder.path().join("model")).unwrap();
    vec![banded("checkpoint: read BF16", BAND, move |out| reader.read_f32("w", 0, out))]
}

fn affine() -> Vec<Case> {
    let mut cases = Vec::new();
    for (shape @ (rows, columns), format) in
        [((192, 576), format(4, 64)), ((1024, 3072), format(2, 128)), ((2560, 736), format(5, 32))]
    {
        let (weights, mut hessian) = (bell(1, shape), Hessian::new(columns));
        hessian.add(bell(2, (2048, columns)).view(), &[1.0; 2048], None);
        let compensator = Compensator::new(hessian.matrix().view(), format.group(), 0.1).unwrap();
        let (importance, work) = (hessian.matrix().diag().to_vec(), Work::Values(rows * columns));
        let (name, [a, b, c]) =
            (|call| format!("affine: {call}, {rows}×{columns}, {format}"), [0; 3].map(|_| weights.clone()));
        cases.push(case(name("stock"), work, move || affine::stock(a.view(), format, Dtype::Bf16)));
        cases.push(case(name("fit"), work, move || affine::fit(b.view(), format, Dtype::Bf16, Some(&importance))));
        cases.push(case(name("compensated"), work, move || {
            compensator.round(c.view(), format, Dtype::Bf16, Effort::default(), None)
        }));
    }
    let packed = affine::stock(bell(1, (128, BAND / 128)).view(), format(3, 64), Dtype::Bf16).unwrap();
    cases.push(banded("affine: decode 3b/g64", BAND, move |out| packed.decode_into(out)));
    cases
}

fn imatrix() -> Vec<Case> {
    let hessian = |(tokens, columns): (usize, usize)| {
        let (inputs, work) = (bell(1, (tokens, columns)), Work::Products(tokens * columns * columns / 2));
        case(format!("imatrix: Hessian, {tokens}×{columns}"), work, move || {
            Hessian::new(columns).add(inputs.view(), &vec![1.0; tokens], None);
        })
    };
    let inputs = bell(1, (128, BAND / 128));
    let importance = banded("imatrix: importance", BAND, move |_| Importance::new(1, BAND / 128).add(0, inputs.view()));
    vec![importance, hessian((1024, 512)), hessian((4096, 3072))]
}

fn alloc() -> Vec<Case> {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut item = |index: usize| {
        let (weights, sensitivity) = (128 * rng.usize(1_000..100_000), (8.0 * rng.f64()).exp());
        let choice = |format: Format| {
            let error =
                sensitivity * (0.9 + 0.2 * rng.f64()) * (format.group() as f64).ln() / 4f64.powi(format.bits() as i32);
            Choice::new(format.bits(), format.group(), format.bytes(weights), error)
        };
        let choices = Format::all_for(128).map(choice).collect();
        Item { name: index.to_string(), role: String::new(), layer: None, choices }
    };
    let solve = |(items, solver)| {
        let problem = Problem::new((0..items).map(&mut item).collect()).unwrap();
        let budget = Budget::bytes(problem.smallest().unwrap().bytes * 3 / 2);
        case(format!("alloc: {solver:?}, {items} items"), Work::Call, move || problem.solve(budget, solver))
    };
    [(600, Solver::Exact), (10_000, Solver::Exact), (10_000, Solver::Greedy)].map(solve).into()
}

fn metrics() -> Vec<Case> {
    let kl = |(positions, vocabulary): (usize, usize)| {
        let [reference, candidate] = [1, 2].map(|seed| bell(seed, (positions, vocabulary)));
        case(format!("metrics: KL, {positions}×{vocabulary}"), Work::Values(2 * positions * vocabulary), move || {
            Comparison::new(&vec![None; positions]).add_band(reference.view(), candidate.view())
        })
    };
    [(256, 512), (64, 248_320)].map(kl).into()
}

fn large_config() -> Value {
    serde_json::from_str(include_str!("../fixtures/geometry/qwen35-122b.json")).unwrap()
}

fn descriptions() -> Vec<Case> {
    let (config, cycles) = (large_config(), [47.7, 31.8, 24.0].map(mtp::Cycle::single_run));
    vec![
        case("arch: describe 122B", Work::Call, move || Model::from_config(&config)),
        case("mtp: advise", Work::Call, move || mtp::advise(&[0.7, 0.5], &cycles)),
    ]
}

/// A model of any size, whose Q8_0 weights are decoded from a pool larger than the caches.
struct Pooled(Model, Arc<Vec<u8>>);

const POOL_BLOCKS: usize = 3_000_017;

impl Weights for Pooled {
    fn model(&self) -> &Model {
        &self.0
    }

    fn read_rows(&self, id: usize, rows: Range<usize>, out: &mut [f32]) -> Result<(), arch::Error> {
        if !self.0[id].is_matrix() {
            out.fill(0.5);
            return Ok(());
        }
        let first = (id * 7919 + rows.start * self.0[id].columns() / 32) % (POOL_BLOCKS - out.len() / 32);
        Kind::Q8_0.decode(&self.1[Kind::Q8_0.bytes(32 * first)..][..Kind::Q8_0.bytes(out.len())], out);
        Ok(())
    }
}

fn forward() -> Vec<Case> {
    const TOKENS: usize = 4096;
    let small = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 576, "intermediate_size": 1536,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "rms_norm_eps": 1e-5,
    });
    let (mut rng, mut pool) = (fastrand::Rng::with_seed(1), vec![0; Kind::Q8_0.bytes(32 * POOL_BLOCKS)]);
    rng.fill(&mut pool);
    pool.chunks_mut(Kind::Q8_0.bytes(32)).for_each(|block| block[..2].copy_from_slice(&[0, 8]));
    let pool = Arc::new(pool);
    let [small, large] =
        [small, large_config()].map(|config| Arc::new(Pooled(Model::from_config(&config).unwrap(), pool.clone())));
    let block = |(name, weights, number): (&str, &Arc<Pooled>, usize)| {
        let (weights, model) = (weights.clone(), &weights.0);
        let per_token = model.blocks[number].branches.iter().map(|branch| {
            let tensors = branch.inputs.iter().copied().chain([branch.output]).chain(branch.gate.tensor());
            // A query meets half of its window on average, once for the keys and once for the values.
            let scores = branch.core.as_kind::<Attention>().map_or(0, |a| 512 * a.heads * a.head_dim);
            scores
                + tensors.map(|id| (model[id].values() as f64 * model.read_share(&model[id])) as usize).sum::<usize>()
        });
        let (states, batch) = (bell(1, (TOKENS, model.hidden)), Batch::pack(&vec![vec![0; 512]; 8], TOKENS).remove(0));
        case(
            format!("forward: {name}, {TOKENS} tokens"),
            Work::Products(TOKENS * per_token.sum::<usize>()),
            move || {
                let block = &weights.0.blocks[number];
                Runner::new(&*weights).block(block, &batch, (*states).clone(), &mut Carry::default()).unwrap()
            },
        )
    };
    let blocks = [
        ("attention 576 wide", &small, 0),
        ("MLP 576 wide", &small, 1),
        ("122B delta net", &large, 0),
        ("122B attention", &large, 6),
        ("122B, 256 experts", &large, 1),
    ];
    let (mut cases, states) = (Vec::from(blocks.map(block)), bell(1, (512, large.0.hidden)));
    let work = Work::Products(512 * large.0[large.0.head].values());
    cases.push(case("forward: head of 248,320, 512 tokens", work, move || {
        let runner = Runner::new(&*large);
        let logits = |tokens| black_box(runner.head_band(tokens).unwrap().logits(states.view())).len();
        runner.vocabulary_bands().par_bridge().map(logits).sum::<usize>()
    }));
    cases
}
