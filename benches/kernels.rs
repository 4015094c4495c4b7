//! Each crate's hot calls under criterion, to compare a change with the run before it.
//!
//!     cargo bench --bench kernels -- affine
//!
//! It uses all threads, or `RAYON_NUM_THREADS`.

mod cases;

use cases::Work;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

fn kernels(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("kernels");
    for case in cases::all() {
        let count = match case.work {
            Work::Values(count) | Work::Products(count) => count,
            Work::Call => 1,
        };
        group.sample_size(10).throughput(Throughput::Elements(count as u64));
        group.bench_function(&case.name, |bencher| bencher.iter(&case.run));
    }
}

criterion_group!(benches, kernels);
criterion_main!(benches);
