//! A block so wide that it takes a batch in parts.

use std::ops::Range;

use quantloom_arch::{Model, Weights};
use quantloom_forward::{Batch, Runner, Tape};

struct Waves(Model);

impl Weights for Waves {
    fn model(&self) -> &Model {
        &self.0
    }

    fn read_rows(&self, id: usize, rows: Range<usize>, out: &mut [f32]) -> Result<(), quantloom_arch::Error> {
        let first = id + rows.start * self.0[id].columns();
        (first..).zip(out).for_each(|(index, value)| *value = 0.3 * (index as f32).sin());
        Ok(())
    }
}

#[test]
fn parts_of_a_batch_give_the_states_of_small_batches() {
    let config = serde_json::json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8200, "head_dim": 1024,
        "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 50, "rms_norm_eps": 1e-5,
    });
    let (weights, mut rng) = (Waves(Model::from_config(&config).unwrap()), fastrand::Rng::with_seed(1));
    let sequences: Vec<Vec<u32>> = (0..60).map(|_| (0..rng.usize(1..50)).map(|_| rng.u32(..50)).collect()).collect();
    let run = |rows| {
        let (batches, tape) = (Batch::pack(&sequences, rows), Tape::in_memory());
        Runner::new(&weights).run(&batches, &tape, 0, &|| {}).unwrap();
        (0..batches.len()).flat_map(|index| tape.get((0, index)).unwrap()).collect::<Vec<f32>>()
    };
    let (whole, small) = (run(4096), run(500));
    assert!(whole.len() > 8 * 1200 && whole.len() == small.len());
    assert!(whole.iter().zip(&small).all(|(a, b)| (a - b).abs() < 1e-3));
}
