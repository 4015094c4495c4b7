//! A tape that outlives its process.

use std::collections::HashMap;

use quantloom_forward::{Matrix, Precision, Tape, TapeIndex};

#[test]
fn either_of_the_last_two_saves_can_be_reopened_whatever_was_written_since() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(4));
    let (path, mut held) = (folder.path().join("tape"), HashMap::new());
    let (mut tape, mut saves) = (Tape::lasting(200, &path, TapeIndex::default()), Vec::new());
    for step in 0..2000 {
        let key = (0, random.usize(..6));
        match random.u8(..20) {
            0 => saves.push((tape.save().unwrap(), held.clone())),
            1..6 => held.remove(&key).into_iter().for_each(|matrix| assert_eq!(tape.take(key).unwrap(), matrix)),
            _ => {
                held.insert(key, Matrix::from_elem((random.usize(1..9), 3), step as f32));
                tape.put(key, held[&key].clone(), Precision::Exact).unwrap();
            }
        }
        for (index, held) in saves.iter().rev().take(2) {
            let reopened = Tape::lasting(0, &path, index.clone());
            assert!(held.iter().all(|(&key, matrix)| reopened.get(key).unwrap() == matrix));
        }
    }
    assert!(path.metadata().unwrap().len() < 40 * 96, "rooms are reused");
}
