//! Shards, and output that is whole or absent.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use quantloom_checkpoint::audit::{check_files, listed_files};
use quantloom_checkpoint::files::read_text;
use quantloom_checkpoint::{Dtype, Error, Layout, Reader, Spec, Staging, Watch};

/// Three tensors of 8 bytes, in shards of `shard_bytes`.
fn build(target: &Path, shard_bytes: u64, replace: bool) -> Result<u64, Error> {
    let layout = Layout::new(["a", "b", "c"].map(|name| Spec::new(name, Dtype::F32, &[2])).into(), shard_bytes);
    let staging = Staging::begin(target, replace, &[])?;
    let shards = staging.shards(&layout)?;
    ["a", "b", "c"].iter().try_for_each(|name| shards.write(name, 0, &[1.5f32, shard_bytes as f32]))?;
    staging.write("config.json", b"{}")?;
    staging.commit(shards).map(|()| layout.file_bytes())
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn the_safetensors_crate_reads_what_was_planned_to_the_byte() {
    let parent = tempfile::tempdir().unwrap();
    let planned = build(&parent.path().join("m"), 16, false).unwrap();
    let shards = [1, 2]
        .map(|number| fs::read(parent.path().join(format!("m/model-0000{number}-of-00002.safetensors"))).unwrap());
    assert_eq!((shards[0].len() + shards[1].len()) as u64, planned);
    let last = safetensors::SafeTensors::deserialize(&shards[1]).unwrap();
    assert_eq!(last.tensor("c").unwrap().data(), [1.5f32, 16.0].map(f32::to_le_bytes).concat());
    assert_eq!(names(parent.path()), ["m"]);
}

#[test]
fn replacing_drops_old_shards_and_keeps_the_users_files() {
    let parent = tempfile::tempdir().unwrap();
    let target = parent.path().join("m");
    build(&target, 8, false).unwrap();
    fs::write(target.join("notes.txt"), "mine").unwrap();
    assert!(build(&target, 99, false).unwrap_err().cause.contains("already exists"));
    build(&target, 99, true).unwrap();
    assert_eq!(names(&target), ["config.json", "model.safetensors", "model.safetensors.index.json", "notes.txt"]);
    let inside = Staging::begin(&target, true, &[&target.join("notes.txt")]).unwrap_err();
    assert!(inside.cause.contains("in use"));
    assert!(build(parent.path(), 99, true).unwrap_err().cause.contains("not a model folder"));
}

#[test]
fn an_unfinished_or_second_run_leaves_nothing() {
    let parent = tempfile::tempdir().unwrap();
    let target = parent.path().join("m");
    let staging = Staging::begin(&target, false, &[]).unwrap();
    assert!(build(&target, 8, false).unwrap_err().cause.contains("another run"));
    assert!(staging.check_space(u64::MAX).unwrap_err().cause.contains("not enough disk"));
    let shards = staging.shards(&Layout::new(vec![Spec::new("a", Dtype::F32, &[2])], 8)).unwrap();
    assert!(shards.write("a", 1, &[0f32; 2]).is_err());
    shards.write("a", 1, &[0f32]).unwrap();
    assert!(staging.commit(shards).unwrap_err().cause.contains("4 of its 8 bytes"));
    assert!(names(parent.path()).is_empty());
}

#[test]
fn a_replacement_that_was_cut_short_is_undone() {
    let parent = tempfile::tempdir().unwrap();
    let target = parent.path().join("m");
    build(&target, 8, false).unwrap();
    fs::create_dir(parent.path().join(".m.partial")).unwrap();
    fs::rename(&target, parent.path().join(".m.partial/replaced")).unwrap();
    assert!(build(&target, 99, false).unwrap_err().cause.contains("already exists"));
    assert_eq!(Reader::open(&target).unwrap().paths().count(), 3);
}

#[test]
fn missing_and_truncated_shards_are_named() {
    let parent = tempfile::tempdir().unwrap();
    let (target, shard) = (parent.path().join("m"), parent.path().join("m/model-00002-of-00003.safetensors"));
    build(&target, 8, false).unwrap();
    let bytes = fs::read(&shard).unwrap();
    for length in 0..bytes.len() {
        fs::write(&shard, &bytes[..length]).unwrap();
        let error = Reader::open(&target).unwrap_err();
        assert!(error.path == shard && error.cause.contains("truncated"), "{error}");
    }
    fs::remove_file(&shard).unwrap();
    assert!(Reader::open(&target).unwrap_err().cause.contains("missing"));
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), &utf16] {
        fs::write(file.path(), bytes).unwrap();
        assert_eq!(read_text(file.path()).unwrap(), "é\nb");
    }
    fs::write(file.path(), b"\xe9\nb").unwrap();
    assert!(read_text(file.path()).unwrap_err().cause.contains("UTF-8"));
}

#[test]
fn values_of_another_type_and_tensors_with_holes_are_refused() {
    let parent = tempfile::tempdir().unwrap();
    let staging = Staging::begin(&parent.path().join("m"), false, &[]).unwrap();
    let mut specs = vec![Spec::new("w", Dtype::F16, &[4])];
    specs.extend(Spec::packed("m", &[1, 64], 4, 64, Dtype::BF16));
    let shards = staging.shards(&Layout::new(specs, Layout::SHARD_BYTES)).unwrap();
    assert!(shards.write("w", 0, &[1f32; 2]).unwrap_err().cause.contains("has type F16, not f32"));
    assert!(shards.reader().unwrap().read("w", 0, &mut [0f32]).is_err());
    assert!(shards.write_f32("w", 0, &[7e4]).unwrap_err().cause.contains("no finite F16"));
    assert!(shards.write_packed("m", 0, &[0; 6], &[1.0], &[0.0]).unwrap_err().cause.contains("another format"));
    assert!(shards.write_packed("m", 0, &[0; 8], &[1.001], &[0.0]).unwrap_err().cause.contains("not rounded to BF16"));
    shards.write_packed("m", 0, &[0; 8], &[1.0], &[0.0]).unwrap();
    [0, 0, 1, 3].into_iter().for_each(|start| shards.write_f32("w", start, &[1.0]).unwrap());
    assert!(staging.commit(shards).unwrap_err().cause.contains("6 of its 8 bytes"));
}

/// A build whose manifest lists its files, one of them in a subfolder.
fn build_with_manifest(target: &Path, template: &str) -> Result<(), Error> {
    let staging = Staging::begin(target, true, &[])?;
    let shards = staging.shards(&Layout::new(vec![Spec::new("a", Dtype::F32, &[1])], 8))?;
    shards.write("a", 0, &[1f32])?;
    staging.write("config.json", b"{}")?;
    staging.write(template, b"hello")?;
    let manifest = serde_json::json!({"files": staging.digests()?});
    staging.write("quantloom.json", manifest.to_string().as_bytes())?;
    staging.commit(shards)
}

#[test]
fn only_what_the_manifest_lists_is_deleted() {
    let parent = tempfile::tempdir().unwrap();
    let target = parent.path().join("m");
    build_with_manifest(&target, "extra/old.jinja").unwrap();
    assert_eq!(check_files(&target, &listed_files(&target).unwrap()).unwrap(), [""; 0]);
    for name in ["model_lora.safetensors", "vocab.json", "LICENSE"] {
        fs::write(target.join(name), "mine").unwrap();
        let error = build_with_manifest(&target, "LICENSE").unwrap_err();
        assert!(error.path.ends_with(name) && error.cause.contains("never deleted"), "{error}");
        assert_eq!(fs::read_to_string(target.join(name)).unwrap(), "mine");
        fs::remove_file(target.join(name)).unwrap();
    }
    fs::create_dir_all(target.join(".git/refs")).unwrap();
    fs::write(target.join("extra/mine.txt"), "mine").unwrap();
    build_with_manifest(&target, "extra/new.jinja").unwrap();
    assert_eq!(names(&target.join("extra")), ["mine.txt", "new.jinja"]);
    assert!(target.join(".git/refs").is_dir());
    assert_eq!(
        check_files(&target, &listed_files(&target).unwrap()).unwrap(),
        ["extra/mine.txt: it is not in the manifest"]
    );
    assert!(build_with_manifest(&target, "../outside").is_err());
}

#[test]
fn a_folder_that_only_finder_has_touched_is_empty() {
    let parent = tempfile::tempdir().unwrap();
    let target = parent.path().join("m");
    fs::create_dir(&target).unwrap();
    fs::write(target.join(".DS_Store"), "view").unwrap();
    build(&target, 99, false).unwrap();
    assert_eq!(names(&target), [".DS_Store", "config.json", "model.safetensors", "model.safetensors.index.json"]);
}

#[test]
fn a_watch_goes_by_content() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("input");
    for by_sha256 in [false, true] {
        fs::write(&path, vec![1; 600_000]).unwrap();
        let modified = path.metadata().unwrap().modified().unwrap();
        let watch = Watch::begin(&[&path]).unwrap();
        if by_sha256 {
            drop(watch.digest(&|| true).unwrap())
        } else {
            watch.checksum().unwrap()
        }
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        watch.check().unwrap();
        file.write_all_at(&[2], 599_999).unwrap();
        file.set_modified(modified).unwrap();
        assert!(watch.check().unwrap_err().cause.contains("changed"));
    }
}
