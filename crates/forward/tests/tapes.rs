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

#[test]
fn damage_to_a_saved_tape_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tape");
    let mut tape = Tape::lasting(40, &path, TapeIndex::default());
    for index in 0..3 {
        tape.put((0, index), Matrix::ones((3, 3)), Precision::Exact).unwrap();
    }
    let index = tape.save().unwrap();
    let is_intact = || Tape::lasting(0, &path, index.clone()).is_intact();
    assert!(is_intact());
    let saved = std::fs::read(&path).unwrap();
    for at in 0..saved.len() {
        let mut changed = saved.clone();
        changed[at] ^= 1;
        for bytes in [&changed[..], &saved[..at]] {
            std::fs::write(&path, bytes).unwrap();
            assert!(!is_intact(), "byte {at}");
        }
    }
}
