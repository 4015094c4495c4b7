//! The cache: its layout, and when it serves.

use std::cell::Cell;
use std::fs;
use std::ops::ControlFlow;

use quantloom_checkpoint::sha256;
use quantloom_hub::{ErrorKind, Event, git_hash};
use serde_json::{Value, json};

use crate::harness::{MODEL, Trial, WEIGHTS, contents};
use crate::mock::{Answer, COMMIT};

#[test]
fn the_layout_is_that_of_huggingface_hub() {
    let trial = Trial::new(&["q/x.gguf", "LICENSE"]);
    assert_eq!(trial.fetch("org/name@refs/pr/1").unwrap(), trial.in_snapshot("q/x.gguf"));
    let large = sha256(&contents("q/x.gguf"));
    let small = git_hash(&contents("LICENSE"));
    let link = |name| trial.in_snapshot(name).read_link().unwrap().display().to_string();
    assert_eq!(link("q/x.gguf"), format!("../../../blobs/{large}"));
    assert_eq!(link("LICENSE"), format!("../../blobs/{small}"));
    assert_eq!(fs::read_to_string(trial.cached("refs/refs/pr/1")).unwrap(), COMMIT);
    let tree: Value =
        serde_json::from_slice(&fs::read(trial.cached(&format!("trees/{COMMIT}.json"))).unwrap()).unwrap();
    let gguf = json!({"size": 1000, "blob_id": git_hash(b"a pointer"), "lfs_sha256": large, "lfs_size": 1000});
    let files = json!({"LICENSE": {"size": 1000, "blob_id": small}, "q/x.gguf": gguf});
    assert_eq!(tree, json!({"format_version": 1, "files": files}));
}

#[test]
fn a_whole_cache_serves_at_once_when_the_hub_fails() {
    let mut trial = Trial::new(&MODEL);
    trial.assert_fetches();
    for status in [401, 429, 503] {
        trial.hub.take_requests();
        trial.hub.misbehave(move |_, answer| *answer = Answer::empty(status, &[]));
        let is_told = Cell::new(false);
        let listener = |event: Event| {
            is_told.set(matches!(event, Event::UsingCache(_)));
            ControlFlow::Continue(())
        };
        assert_eq!(trial.fetch_with("org/name", &listener).unwrap(), trial.in_snapshot(""));
        assert!(is_told.get());
        assert_eq!(trial.hub.take_requests().len(), 1);
    }
    trial.fetch(&format!("org/name@{COMMIT}")).unwrap();
    trial.settings.offline = true;
    trial.assert_fetches();
    trial.assert_refuses("org/name@v2", ErrorKind::Network, &["not in the cache", "HF_HUB_OFFLINE"]);
    assert!(trial.hub.take_requests().is_empty());
}

#[test]
fn a_cache_that_lacks_any_file_does_not_serve() {
    let names = [&MODEL[..], &["chat_template.jinja", "model-mtp.safetensors", "LICENSE"]].concat();
    let mut trial = Trial::new(&names);
    trial.assert_fetches();
    for name in names {
        fs::remove_file(trial.in_snapshot(name).canonicalize().unwrap()).unwrap();
        trial.settings.offline = true;
        for id in ["org/name".into(), format!("org/name@{COMMIT}")] {
            trial.assert_refuses(&id, ErrorKind::Network, &[&format!("lacks {name};")]);
        }
        trial.settings.offline = false;
        trial.assert_fetches();
    }
}

#[test]
fn a_cache_without_a_listing_is_judged_by_its_own_files() {
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let ggufs = ["x-Q8_0-00001-of-00002.gguf", "x-Q8_0-00002-of-00002.gguf"];
    let mut trial =
        Trial::new(&[&shards[..], &ggufs, &["config.json", "tokenizer.json", "tokenizer_config.json"]].concat());
    let index = json!({"weight_map": {"a": shards[0], "b": shards[1]}}).to_string();
    trial.hub.served().files.insert("model.safetensors.index.json".into(), index.into());
    trial.fetch("org/name").unwrap();
    trial.fetch("org/name:q8_0").unwrap();
    fs::remove_dir_all(trial.cached("trees")).unwrap();
    trial.settings.offline = true;
    for (id, name) in [("org/name", shards[1]), ("org/name", "tokenizer_config.json"), ("org/name:q8_0", ggufs[1])] {
        trial.fetch(id).unwrap();
        fs::rename(trial.in_snapshot(name), trial.in_snapshot("aside")).unwrap();
        trial.assert_refuses(id, ErrorKind::Network, &["lacks", name]);
        fs::rename(trial.in_snapshot("aside"), trial.in_snapshot(name)).unwrap();
    }
}

#[test]
fn a_later_run_goes_on_from_what_was_saved_unless_that_is_damaged() {
    let whole = contents(WEIGHTS);
    let cases: [(&[u8], &[_]); 4] = [
        (&whole[..300], &[(300, 999)]),
        (&whole, &[]),
        (&[0; 300], &[(300, 999), (0, 999)]),
        (&[0; 1001], &[(0, 999)]),
    ];
    for (saved, ranges) in cases {
        let trial = Trial::new(&MODEL);
        fs::create_dir_all(trial.cached("blobs")).unwrap();
        fs::write(trial.cached(&format!("blobs/{}.partial", sha256(&whole))), saved).unwrap();
        trial.assert_fetches();
        assert_eq!(trial.ranges(WEIGHTS), ranges);
    }
}

#[test]
fn a_cancelled_download_keeps_what_arrived() {
    let mut trial = Trial::new(&["x.gguf"]);
    trial.settings.range_bytes = 500;
    let received = Cell::new(0);
    let stop_halfway = |event: Event| {
        if let Event::Received(bytes) = event {
            received.set(received.get() + bytes);
        }
        if received.get() < 500 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    assert_eq!(trial.fetch_with("org/name", &stop_halfway).unwrap_err().kind(), ErrorKind::Cancelled);
    trial.fetch("org/name").unwrap();
    assert_eq!(trial.ranges("x.gguf"), [(0, 499), (500, 999)]);
}

#[test]
fn cut_weights_are_fetched_again_and_an_edited_config_is_left_alone() {
    let trial = Trial::new(&MODEL);
    trial.assert_fetches();
    fs::write(trial.in_snapshot(WEIGHTS), "cut").unwrap();
    trial.assert_fetches();
    fs::write(trial.in_snapshot("config.json"), "mine").unwrap();
    trial.assert_refuses("org/name", ErrorKind::BadInput, &["config.json", "differs from the hub's"]);
    assert_eq!(fs::read(trial.in_snapshot("config.json")).unwrap(), b"mine");
}

#[test]
fn a_share_needs_neither_symlinks_nor_locks() {
    let mut trial = Trial::new(&MODEL);
    trial.settings.symlinks = false;
    let older_blob = trial.cached(&format!("blobs/{}", git_hash(&contents("config.json"))));
    fs::create_dir_all(trial.cached("blobs")).unwrap();
    fs::write(&older_blob, contents("config.json")).unwrap();
    fs::write(trial.settings.cache.join(".locks"), "no folder, so no lock can be taken").unwrap();
    trial.assert_fetches();
    assert!(MODEL.iter().all(|name| trial.in_snapshot(name).symlink_metadata().unwrap().is_file()));
    let blobs: Vec<_> = trial.cached("blobs").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(blobs, [older_blob]);
}

#[test]
fn a_download_waits_for_another_of_the_same_file() {
    let trial = Trial::new(&["x.gguf"]);
    let hash = sha256(&contents("x.gguf"));
    let locks = trial.settings.cache.join(".locks/models--org--name");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(format!("{hash}.lock"))).unwrap();
    lock.lock().unwrap();
    let finish_the_other = |event: Event| {
        if let Event::Queued("x.gguf") = event {
            fs::create_dir_all(trial.cached("blobs")).unwrap();
            fs::write(trial.cached(&format!("blobs/{hash}")), contents("x.gguf")).unwrap();
            lock.unlock().unwrap();
        }
        ControlFlow::Continue(())
    };
    trial.fetch_with("org/name", &finish_the_other).unwrap();
    assert_eq!(trial.ranges("x.gguf"), []);
}

#[test]
fn a_cache_that_cannot_be_written_is_a_local_error() {
    let trial = Trial::new(&MODEL);
    fs::write(&trial.settings.cache, "no folder").unwrap();
    trial.assert_refuses("org/name", ErrorKind::Io(std::io::ErrorKind::NotADirectory), &["models--org--name"]);
}
