//! How much each token matters, from the gradients that it causes.

use std::collections::BTreeMap;

/// Each token's squared gradient norm at a set of projections, per unit of route weight.
///
/// Projections are kept apart by a key and summed at the end, so the order of calls for different keys does not matter.
#[derive(Clone, Debug)]
pub struct TokenNorms<K>(BTreeMap<K, Vec<Share>>);

/// One token's part at one projection.
#[derive(Clone, Debug)]
struct Share {
    token: usize,
    norm: f32,
    squared_weight: f32,
}

impl<K> Default for TokenNorms<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> TokenNorms<K> {
    /// Begins a batch at one projection: each token that takes it, with its route weight.
    pub fn begin(&mut self, key: K, tokens: impl Iterator<Item = (usize, f32)>) {
        let shares = tokens.map(|(token, weight)| Share { token, norm: 0.0, squared_weight: weight * weight });
        self.0.entry(key).or_default().extend(shares);
    }

    /// Adds that batch's squared norms at some or all of the projection's outputs.
    ///
    /// # Panics
    /// If no batch with so many tokens was begun.
    pub fn add(&mut self, key: &K, squared_norms: &[f32]) {
        let shares = self.0.get_mut(key).expect("a batch was begun");
        let first = shares.len() - squared_norms.len();
        for (share, norm) in shares[first..].iter_mut().zip(squared_norms) {
            share.norm += norm;
        }
    }

    /// The result for each of `tokens` tokens.
    ///
    /// # Panics
    /// If there were more.
    pub fn per_token(&self, tokens: usize) -> Vec<f32> {
        let mut norms = vec![0.0; tokens];
        let mut weights = vec![0.0f32; tokens];
        for share in self.0.values().flatten() {
            norms[share.token] += share.norm;
            weights[share.token] += share.squared_weight;
        }
        norms.iter().zip(weights).map(|(norm, weight)| norm / weight.max(1e-12)).collect()
    }
}

/// How much each token should count in a [`Hessian`](crate::Hessian): its squared gradient norm to this `power`,
/// scaled to a mean of 1. One sampled label per position makes the norms noisy, and a power below 1 tames that.
pub fn token_weights(squared_norms: &[f32], power: f32) -> Vec<f32> {
    let weights: Vec<f32> = squared_norms.iter().map(|norm| norm.powf(power)).collect();
    let mean = weights.iter().map(|&weight| f64::from(weight)).sum::<f64>() / weights.len() as f64;
    let usable = mean > 0.0 && mean.is_finite();
    weights.iter().map(|&weight| if usable { (f64::from(weight) / mean) as f32 } else { 1.0 }).collect()
}

/// [`token_weights`] with the mean of the norms themselves, for a Hessian that is added to one of gradients.
pub fn unscaled_token_weights(squared_norms: &[f32], power: f32) -> Vec<f32> {
    let mean = squared_norms.iter().sum::<f32>() / squared_norms.len() as f32;
    token_weights(squared_norms, power).iter().map(|weight| weight * mean).collect()
}

/// The weights of the `rows` that take one expert: each token's own, times its route weight to this `power`.
///
/// # Panics
/// If a row has no token weight.
pub fn routed_weights(token_weights: &[f32], rows: &[usize], route_weights: &[f32], power: i32) -> Vec<f32> {
    rows.iter().zip(route_weights).map(|(&row, weight)| token_weights[row] * weight.powi(power)).collect()
}
