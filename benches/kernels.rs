//! Each crate's hot call, on all threads. Set `RAYON_NUM_THREADS=1` for one.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ndarray::Array2;
use quantloom::affine::{self, Compensator, Dtype, Effort, Format};
use quantloom::alloc::{Budget, Choice, Item, Problem, Solver};
use quantloom::gguf::Kind;
use quantloom::imatrix::{Hessian, weighted_squares};
use quantloom::metrics::Comparison;

const SHAPE: (usize, usize) = (512, 1024);
const VALUES: usize = SHAPE.0 * SHAPE.1;

fn bell(seed: u64, shape: (usize, usize)) -> Array2<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array2::from_shape_simple_fn(shape, || (0..6).map(|_| rng.f32() - 0.5).sum())
}

fn decoding(criterion: &mut Criterion) {
    let (mut group, mut out) = (criterion.benchmark_group("decode"), vec![0.0; VALUES]);
    group.throughput(Throughput::Elements(VALUES as u64));
    for kind in [Kind::BF16, Kind::F16, Kind::Q8_0, Kind::Q4_K, Kind::IQ2_XS, Kind::MXFP4] {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..kind.bytes(VALUES)).map(|_| rng.u8(32..64)).collect();
        group.bench_function(kind.name(), |bencher| bencher.iter(|| kind.decode(&bytes, &mut out)));
    }
    let packed = affine::stock(bell(1, SHAPE).view(), Format::new(3, 64).unwrap(), Dtype::Bf16).unwrap();
    group.bench_function("affine 3b", |bencher| bencher.iter(|| packed.decode_into(&mut out)));
}

fn rounding(criterion: &mut Criterion) {
    let (weights, inputs, mut hessian) = (bell(1, SHAPE), bell(2, (2048, SHAPE.1)), Hessian::new(SHAPE.1));
    hessian.add(inputs.view(), &[1.0; 2048], None);
    let (hessian, mut group) = (hessian.matrix(), criterion.benchmark_group("round"));
    let (importance, view) = (hessian.diag().to_vec(), weights.view());
    group.throughput(Throughput::Elements(VALUES as u64));
    for format in [(2, 128), (4, 64), (6, 32)].map(|(bits, size)| Format::new(bits, size).unwrap()) {
        let compensator = Compensator::new(hessian.view(), format.group(), 0.1).unwrap();
        group.bench_function(format!("stock {format}"), |b| b.iter(|| affine::stock(view, format, Dtype::Bf16)));
        group.bench_function(format!("fit {format}"), |b| {
            b.iter(|| affine::fit(view, format, Dtype::Bf16, Some(&importance)))
        });
        group.bench_function(format!("compensated {format}"), |b| {
            b.iter(|| compensator.round(view, format, Dtype::Bf16, Effort::default(), None))
        });
    }
}

fn errors(criterion: &mut Criterion) {
    let (first, second, mut group) = (bell(1, SHAPE), bell(2, SHAPE), criterion.benchmark_group("error"));
    group.throughput(Throughput::Elements(VALUES as u64));
    group.bench_function("imatrix model", |bencher| bencher.iter(|| weighted_squares(first.view(), &[0.5; SHAPE.1])));
    group.bench_function("kl", |bencher| {
        bencher.iter(|| Comparison::new(&[None; SHAPE.0]).add(first.view(), second.view()))
    });
}

fn solver(criterion: &mut Criterion) {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut item = |index: usize| {
        let (weights, sensitivity) = (128 * rng.usize(1_000..100_000), (8.0 * rng.f64()).exp());
        let choice = |format: Format| {
            let error =
                sensitivity * (0.9 + 0.2 * rng.f64()) * (format.group() as f64).ln() / 4f64.powi(format.bits() as i32);
            Choice::new(format.bits(), format.group(), format.bytes(weights), error)
        };
        Item {
            name: index.to_string(),
            role: String::new(),
            layer: None,
            choices: Format::all_for(128).map(choice).collect(),
        }
    };
    let problem = Problem::new((0..10_000).map(&mut item).collect()).unwrap();
    let budget = Budget::bytes(problem.smallest().unwrap().bytes * 3 / 2);
    for (name, solver) in [("greedy", Solver::Greedy), ("exact", Solver::Exact)] {
        criterion.bench_function(&format!("solve 10000 items/{name}"), |bencher| {
            bencher.iter(|| problem.solve(budget, solver))
        });
    }
}

criterion_group!(benches, decoding, rounding, errors, solver);
criterion_main!(benches);
