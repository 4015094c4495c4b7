//! The pipeline keeps the shape that `docs/architecture.md` describes.

use std::fs;
use std::path::{Path, PathBuf};

const STAGES: [&str; 6] = ["source", "score", "calibrate", "plan", "convert", "publish"];
/// What the files at the top export.
const BASE: [&str; 8] = ["Error", "ErrorKind", "Event", "Progress", "Result", "Runtime", "Stage", "Tool"];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The names that a file's code takes straight from the crate's root.
fn root_names(path: &Path) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap();
    let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let is_in_name = |character: char| character.is_alphanumeric() || character == '_';
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let listed = match rest.strip_prefix('{') {
            Some(list) => list.split('}').next(),
            None => rest.split(|character| !is_in_name(character)).next(),
        };
        names.extend(listed.unwrap().split(',').map(|name| name.trim().to_owned()));
    }
    names
}

#[test]
fn each_stage_uses_only_those_before_it() {
    let pipeline = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/pipeline");
    let top: Vec<_> = sources(&pipeline).into_iter().filter(|path| path.parent() == Some(&pipeline)).collect();
    assert!(top.len() <= 10);
    let stages = STAGES.iter().map(|stage| sources(&pipeline.join(stage)));
    for (allowed, files) in [top].into_iter().chain(stages).enumerate() {
        assert!(files.len() > 5);
        for path in files {
            for name in root_names(&path) {
                // A stage's type by its short name would hide where it comes from.
                let is_hidden = name.starts_with(char::is_uppercase) && !BASE.contains(&name.as_str());
                assert!(!is_hidden && !STAGES[allowed..].contains(&name.as_str()), "{} uses {name}", path.display());
            }
        }
    }
}
