//! Shard sets, folders and damaged files.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quantloom_gguf::{Gguf, Header, Kind, Metadata, Value, Writer};

fn file(metadata: &[(&str, Value)], tensors: &[&str]) -> Vec<u8> {
    let metadata: Metadata = metadata.iter().map(|(key, value)| (key.to_string(), value.clone())).collect();
    let table: Vec<_> = tensors.iter().map(|name| (name.to_string(), vec![2, 3], Kind::F32)).collect();
    let mut writer = Writer::new(Vec::new(), &metadata, &table).unwrap();
    tensors.iter().for_each(|name| writer.write_f32(&[name.len() as f32; 6]).unwrap());
    writer.finish().unwrap()
}

fn shard_set(folder: &Path) {
    for (no, tensors) in [&[][..], &["blk.0.a"], &["output"]].into_iter().enumerate() {
        let split = [
            ("split.no", Value::U16(no as u16)),
            ("split.count", Value::U16(3)),
            ("split.tensors.count", Value::I32(2)),
        ];
        fs::write(folder.join(format!("m-0000{}-of-00003.gguf", no + 1)), file(&split, tensors)).unwrap();
    }
}

#[test]
fn any_shard_or_the_folder_opens_the_whole_set() {
    let folder = tempfile::tempdir().unwrap();
    shard_set(folder.path());
    fs::write(folder.path().join("imatrix.gguf"), file(&[("general.type", "imatrix".into())], &["blk.0.a.in_sum2"]))
        .unwrap();
    fs::write(folder.path().join("mtp.GGUF"), file(&[], &["blk.1.a"])).unwrap();
    for name in ["", "m-00001-of-00003.gguf", "m-00003-of-00003.gguf"] {
        let (gguf, mut row) = (Gguf::open(folder.path().join(name)).unwrap(), [0.0; 3]);
        gguf.read_rows("output", 1..2, &mut row).unwrap();
        assert_eq!((gguf.tensors().len(), row), (2, [6.0; 3]));
        assert!(gguf.read_rows("output", 2..3, &mut row).is_err());
    }
    fs::write(folder.path().join("other.gguf"), file(&[], &["blk.0.a"])).unwrap();
    assert!(Gguf::open(folder.path()).unwrap_err().cause.contains("several models"));
}

#[test]
fn missing_truncated_and_renamed_shards_are_named() {
    let folder = tempfile::tempdir().unwrap();
    shard_set(folder.path());
    let [first, second, renamed] =
        ["m-00001-of-00003.gguf", "m-00002-of-00003.gguf", "x.gguf"].map(|name| folder.path().join(name));
    let bytes = fs::read(&second).unwrap();
    fs::write(&second, &bytes[..bytes.len() - 9]).unwrap();
    let error = Gguf::open(&first).unwrap_err();
    assert!(error.path == second && error.cause.contains("truncated") && error.cause.contains("blk.0.a"), "{error}");
    assert_eq!(Header::open(&first).unwrap().tensors.len(), 2);
    fs::rename(&second, &renamed).unwrap();
    assert!(Gguf::open(&first).unwrap_err().cause.contains("shard 2 of 3 is missing"));
    assert!(Gguf::open(&renamed).unwrap_err().cause.contains("must keep their names"));
}

fn rich_file() -> Vec<u8> {
    let nested = Value::Array(vec![Value::Array(vec![Value::I64(-1)]), Value::Array(vec![Value::F32(0.5)])]);
    file(
        &[("list", Value::Array(vec!["é".into(), "".into()])), ("nested", nested), ("flag", Value::Bool(true))],
        &["a", "bb"],
    )
}

#[test]
fn counts_past_the_limits_are_refused_at_once() {
    let mut bytes = rich_file();
    bytes[8..16].copy_from_slice(&u64::MAX.to_le_bytes());
    assert!(Header::parse(&bytes[..]).unwrap_err().contains("limit"));
    let deep = (0..5).fold(Value::U8(0), |inner, _| Value::Array(vec![inner]));
    assert!(Header::parse(&file(&[("deep", deep)], &[])[..]).unwrap_err().contains("key \"deep\""));
}

#[test]
fn a_huge_array_of_numbers_stays_packed_and_is_written_back() {
    let count = (1 << 20) + 1;
    let bytes = file(&[("many", Value::Array((0..count).map(|index| Value::I16(index as i16)).collect()))], &[]);
    let many = Header::parse(&bytes[..]).unwrap().metadata.remove("many").unwrap();
    let Value::Packed(packed) = &many else { panic!("it was unpacked") };
    assert!(packed.items().eq((0..count).map(|index| Value::I16(index as i16))));
    assert!(file(&[("many", many)], &[]) == bytes);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn whatever_opens_after_damage_can_be_read_in_full(edits in prop::collection::vec((0..320usize, any::<u8>()), 1..4)) {
        let (mut bytes, file) = (rich_file(), tempfile::NamedTempFile::new().unwrap());
        let length = bytes.len();
        edits.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
        fs::write(file.path(), bytes).unwrap();
        if let Ok(gguf) = Gguf::open(file.path()) {
            for tensor in gguf.tensors() {
                let rows = 0..tensor.values() / tensor.columns();
                prop_assert!(gguf.read_rows(&tensor.name, rows, &mut vec![0.0; tensor.values()]).is_ok());
            }
        }
    }
}
