use serde::Serialize;

use crate::Error;

/// A runtime's measured speed at one verify width, drafting included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cycle {
    /// Cycles per second.
    pub per_second: f64,
    /// How far that figure moves between runs, in cycles per second.
    pub noise: f64,
}

impl Cycle {
    /// A speed without noise.
    pub fn exact(per_second: f64) -> Self {
        Self { per_second, noise: 0.0 }
    }

    /// A speed measured once, which is taken to be good to 2%.
    pub fn single_run(per_second: f64) -> Self {
        Self { per_second, noise: 0.02 * per_second }
    }
}

/// The prediction for one draft depth.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Depth {
    /// Tokens drafted per cycle; 0 is plain decoding.
    pub depth: usize,
    /// Tokens kept per cycle, on average.
    pub tokens_per_cycle: f64,
    /// Tokens per second.
    pub tokens_per_second: f64,
    /// The noise in that figure.
    pub noise: f64,
    /// Its ratio to plain decoding.
    pub gain: f64,
}

/// Which draft depth to use.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Advice {
    /// The shallowest depth whose speed is within noise of the fastest.
    pub depth: usize,
    /// Every depth, from 0.
    pub depths: Vec<Depth>,
}

/// Predicts the speed at each depth. `acceptances[d]` is the rate of draft `d + 1` given that the earlier ones were
/// accepted, and `cycles[d]` the speed when `d + 1` tokens are verified at once.
///
/// # Errors
/// If an acceptance is outside 0 to 1, a speed is not positive, or a depth has a speed but no acceptance.
pub fn advise(acceptances: &[f64], cycles: &[Cycle]) -> Result<Advice, Error> {
    if let Some(rate) = acceptances.iter().find(|rate| !(0.0..=1.0).contains(*rate)) {
        return Err(Error(format!("an acceptance must be between 0 and 1, not {rate}")));
    }
    if let Some(cycle) =
        cycles.iter().find(|c| !(c.per_second > 0.0 && c.noise >= 0.0 && (c.per_second + c.noise).is_finite()))
    {
        return Err(Error(format!("a speed must be positive, not {} with noise {}", cycle.per_second, cycle.noise)));
    }
    if !(1..=acceptances.len() + 1).contains(&cycles.len()) {
        let (given, most) = (cycles.len(), acceptances.len() + 1);
        return Err(Error(format!("{given} speeds were given; 1 to {most} are needed, plain decoding first")));
    }
    let (mut reached, mut tokens_per_cycle) = (1.0, 0.0);
    let predict = |(depth, cycle): (usize, &Cycle)| {
        tokens_per_cycle += reached;
        reached *= acceptances.get(depth).unwrap_or(&0.0);
        let (tokens_per_second, noise) = (tokens_per_cycle * cycle.per_second, tokens_per_cycle * cycle.noise);
        Depth { depth, tokens_per_cycle, tokens_per_second, noise, gain: tokens_per_second / cycles[0].per_second }
    };
    let depths: Vec<Depth> = cycles.iter().enumerate().map(predict).collect();
    let fastest =
        depths.iter().fold(depths[0], |best, &d| if d.tokens_per_second > best.tokens_per_second { d } else { best });
    let as_good = |d: &Depth| fastest.tokens_per_second - d.tokens_per_second <= fastest.noise.hypot(d.noise);
    Ok(Advice { depth: depths.iter().position(as_good).unwrap_or(fastest.depth), depths })
}
