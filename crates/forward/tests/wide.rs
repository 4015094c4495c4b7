//! A block so wide that it takes a batch in parts.

use quantloom_arch::{InMemory, Model};
use quantloom_forward::{Batch, Matrix, Runner, Tape};

fn wide() -> InMemory {
    let config = serde_json::json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8200, "head_dim": 1024,
        "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 50, "rms_norm_eps": 1e-5,
    });
    let waves = |first: usize, count: usize| (first..first + count).map(|index| 0.3 * (index as f32).sin()).collect();
    InMemory::new(Model::from_config(&config).unwrap(), |tensor| waves(tensor.id, tensor.values())).unwrap()
}

#[test]
fn parts_of_a_batch_give_the_states_of_small_batches() {
    let (weights, mut rng) = (wide(), fastrand::Rng::with_seed(1));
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

#[test]
fn inputs_of_another_width_are_refused() {
    let weights = wide();
    for width in [4, 16] {
        let error = Runner::new(&weights).logits(Matrix::zeros((2, width)).view()).unwrap_err().to_string();
        assert!(error.contains("lm_head.weight") && error.contains(&format!("inputs of {width}")), "{error}");
    }
}
