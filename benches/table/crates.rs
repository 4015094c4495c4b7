//! The crates' hot calls against the machine's limits.

use std::hint::black_box;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
use crate::cases::{self, Work};
use crate::measure::fastest;

/// Fused multiply-adds in enough independent chains to hide their latency. Returns how many it made.
#[inline(always)]
fn multiply_adds<S: Simd>(simd: S) -> usize {
    const STEPS: usize = 1 << 22;
    let (factor, term) = (S::f32s::splat(simd, black_box(0.5)), S::f32s::splat(simd, black_box(1.0)));
    let mut chains: [S::f32s; 12] = std::array::from_fn(|chain| S::f32s::splat(simd, black_box(chain as f32)));
    for _ in 0..STEPS {
        for chain in &mut chains {
            *chain = chain.mul_add(factor, term);
        }
    }
    STEPS * size_of_val(&black_box(chains)) / size_of::<f32>()
}

/// What a pool's threads can do together in a second.
struct Limits {
    pool: ThreadPool,
    products: f64,
    /// Copies of f32 values within the cache, where the pipeline keeps its bands.
    values: f64,
}

impl Limits {
    fn of(threads: usize) -> Result<Self> {
        let mut limits =
            Self { pool: ThreadPoolBuilder::new().num_threads(threads).build()?, products: 0.0, values: 0.0 };
        limits.raise();
        Ok(limits)
    }

    /// Measures again, and keeps the higher figures.
    fn raise(&mut self) {
        let threads = self.pool.current_num_threads();
        let rate = |work: fn() -> usize| (threads * work()) as f64 / fastest(|| drop(self.pool.broadcast(|_| work())));
        self.products = self.products.max(rate(|| dispatch!(Level::new(), simd => multiply_adds(simd))));
        self.values = self.values.max(rate(|| {
            let (from, mut to) = (vec![1f32; 128 << 10], vec![0f32; 128 << 10]);
            (0..256).for_each(|_| black_box(&mut to).copy_from_slice(&from));
            256 * to.len()
        }));
    }

    fn describe(&self, work: Work, seconds: f64) -> String {
        let rate = |count: usize| count as f64 / seconds;
        match work {
            Work::Values(n) => format!("{:.0} M/s ({:.2}%)", rate(n) / 1e6, 100.0 * rate(n) / self.values),
            Work::Products(n) => format!("{:.0} GFLOP/s ({:.0}%)", rate(n) / 5e8, 100.0 * rate(n) / self.products),
            Work::Call => format!("{:.2?}", std::time::Duration::from_secs_f64(seconds)),
        }
    }
}

/// Times the cases whose name holds `part`.
pub fn table(part: &str) -> Result<()> {
    let threads = rayon::current_num_threads();
    let (mut machines, mut timed) = ([Limits::of(1)?, Limits::of(threads)?], Vec::new());
    for case in cases::all().filter(|case| case.name.contains(part)) {
        let seconds = machines.each_ref().map(|limits| limits.pool.install(|| fastest(&case.run)));
        timed.push((case.name, case.work, seconds));
    }
    // A limit that was measured in a slow moment would flatter every row.
    machines.iter_mut().for_each(Limits::raise);
    let row = |name: &str, cell: &dyn Fn(usize) -> String| println!("| {name} | {} | {} |", cell(0), cell(1));
    println!("| Call | One thread (share of the limit) | {threads} threads |\n|---|---|---|");
    row("limit: copying f32 values in cache", &|column| format!("{:.0} M/s", machines[column].values / 1e6));
    row("limit: f32 multiply-adds", &|column| format!("{:.0} GFLOP/s", machines[column].products / 5e8));
    for (name, work, seconds) in timed {
        row(&name, &|column| machines[column].describe(work, seconds[column]));
    }
    println!();
    Ok(())
}
