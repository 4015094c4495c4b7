//! Writes a sharded Q8_0 GGUF of random weights with the geometry of Qwen3.5-122B-A10B, and an imatrix for it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufWriter, Result};
use std::path::{Path, PathBuf};

use quantloom::arch::{Model, Role, Tensor};
use quantloom::gguf::{Header, Kind, Metadata, Value, Writer};

/// Blocks of random weights. A prime, so that they repeat in step with no row or expert.
const POOL_BLOCKS: usize = 250_007;
/// In f16, 2^-12: weights of about 0.01.
const SCALE: [u8; 2] = [0x00, 0x0c];

/// Cargo runs a benchmark in its package's folder.
pub fn fixture(name: &str) -> PathBuf {
    Path::new("fixtures").join(name)
}

/// The tiny model's metadata at the real sizes.
fn metadata(config: &serde_json::Value, model: &Model) -> Metadata {
    let tiny = fixture("qwen35moe/gguf/tiny-qwen35moe-Q8_0-00001-of-00003.gguf");
    let mut metadata = Header::open(tiny).expect("the fixture is a GGUF").metadata;
    metadata.retain(|key, _| !key.starts_with("split.") && !key.ends_with("recurrent_layers"));
    let size = |field: &str| config[field].as_u64().expect("the geometry has it") as u32;
    let sizes = [
        ("block_count", model.layers as u32 + 1),
        ("embedding_length", size("hidden_size")),
        ("attention.head_count", size("num_attention_heads")),
        ("attention.head_count_kv", size("num_key_value_heads")),
        ("attention.key_length", size("head_dim")),
        ("attention.value_length", size("head_dim")),
        ("rope.dimension_count", size("head_dim") / 4),
        ("expert_count", size("num_experts")),
        ("expert_used_count", size("num_experts_per_tok")),
        ("expert_feed_forward_length", size("moe_intermediate_size")),
        ("expert_shared_feed_forward_length", size("shared_expert_intermediate_size")),
        ("ssm.group_count", size("linear_num_key_heads")),
        ("ssm.time_step_rank", size("linear_num_value_heads")),
        ("ssm.state_size", size("linear_key_head_dim")),
        ("ssm.inner_size", size("linear_num_value_heads") * size("linear_value_head_dim")),
    ];
    metadata.extend(sizes.map(|(key, size)| (format!("qwen35moe.{key}"), Value::U32(size))));
    grow_vocabulary(&mut metadata, model.vocabulary);
    metadata
}

/// A tokenizer of the real size takes more memory than any band of weights, so it gets short words until it has it.
fn grow_vocabulary(metadata: &mut Metadata, size: usize) {
    let keys = ["tokens", "token_type", "merges"].map(|key| format!("tokenizer.ggml.{key}"));
    let [mut tokens, mut kinds, mut merges] = keys.clone().map(|key| match metadata.remove(&key) {
        Some(Value::Array(items)) => items,
        _ => panic!("the fixture lacks {key}"),
    });
    let known: HashSet<String> = tokens.iter().filter_map(Value::as_str).map(Into::into).collect();
    let mut stems: std::collections::VecDeque<String> = ('a'..='z').map(Into::into).collect();
    while let Some(stem) = stems.pop_front().filter(|_| tokens.len() < size) {
        for (letter, word) in ('a'..='z').map(|letter| (letter, format!("{stem}{letter}"))) {
            if !known.contains(&word) && tokens.len() < size {
                tokens.push(word.as_str().into());
                kinds.push(Value::I32(1));
                merges.push(format!("{stem} {letter}").as_str().into());
            }
            stems.push_back(word);
        }
    }
    metadata.extend(keys.into_iter().zip([tokens, kinds, merges].map(Value::Array)));
}

fn kind(tensor: &Tensor) -> Kind {
    if matches!(tensor.role, Role::Small | Role::Router) { Kind::F32 } else { Kind::Q8_0 }
}

/// Writes `layers` layers and the MTP block into the new `folder`, a shard to a layer, and an imatrix for them.
pub fn checkpoint(folder: &Path, imatrix_path: &Path, layers: usize) -> Result<()> {
    std::fs::create_dir(folder)?;
    let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(fixture("geometry/qwen35-122b.json"))?)?;
    config["num_hidden_layers"] = layers.into();
    let (model, mut random) =
        (Model::from_config(&config).expect("the geometry is valid"), fastrand::Rng::with_seed(1));
    let mut bell = || (0..3).map(|_| random.i8(-42..=42)).sum::<i8>() as u8;
    let pool: Vec<u8> = (0..POOL_BLOCKS).flat_map(|_| SCALE.into_iter().chain([0; 32].map(|_| bell()))).collect();

    let shards: Vec<_> = [None].into_iter().chain((0..=layers).map(Some)).collect();
    let (mut at, path) =
        (0, |number: usize| folder.join(format!("model-Q8_0-{:05}-of-{:05}.gguf", number + 1, shards.len())));
    for (number, &layer) in shards.iter().enumerate() {
        let mut metadata = if number == 0 { metadata(&config, &model) } else { Metadata::new() };
        let split = [("split.no", number), ("split.count", shards.len())];
        metadata.extend(split.map(|(key, value)| (key.to_owned(), Value::U16(value as u16))));
        let tensors: Vec<_> = model.tensors().iter().filter(|tensor| tensor.layer == layer).collect();
        let shape = |tensor: &Tensor| tensor.shape.iter().copied().filter(|&size| size > 1).collect();
        let table: Vec<_> =
            tensors.iter().map(|tensor| (tensor.gguf_name.clone(), shape(tensor), kind(tensor))).collect();
        let mut writer = Writer::new(BufWriter::new(File::create(path(number))?), &metadata, &table)?;
        for tensor in tensors {
            if kind(tensor) == Kind::F32 {
                let value = |_| match tensor.role {
                    Role::Router => 0.04 * (random.f32() - 0.5),
                    _ if tensor.gguf_name.ends_with("ssm_a") => -0.1 - random.f32(),
                    _ => 0.5 + random.f32(),
                };
                writer.write_f32(&(0..tensor.values()).map(value).collect::<Vec<_>>())?;
                continue;
            }
            let mut left = Kind::Q8_0.bytes(tensor.values());
            while left > 0 {
                let piece = &pool[at..pool.len().min(at + left)];
                writer.write(piece)?;
                (at, left) = ((at + piece.len()) % pool.len(), left - piece.len());
            }
        }
        writer.finish()?.into_inner()?.sync_all()?;
    }
    imatrix(imatrix_path, &model, &mut random)
}

/// As a publisher's, it has no entries for the head or the MTP block.
fn imatrix(path: &Path, model: &Model, random: &mut fastrand::Rng) -> Result<()> {
    let tensors = || model.trunk().filter(|tensor| tensor.is_matrix() && tensor.layer.is_some());
    let parts = |t: &Tensor| {
        [("in_sum2", t.columns()), ("counts", 1)]
            .map(|(part, width)| (format!("{}.{part}", t.gguf_name), vec![t.experts(), width], Kind::F32))
    };
    let metadata = Metadata::from([("general.type".to_owned(), Value::from("imatrix"))]);
    let mut writer =
        Writer::new(BufWriter::new(File::create(path)?), &metadata, &tensors().flat_map(parts).collect::<Vec<_>>())?;
    for tensor in tensors() {
        writer.write_f32(
            &(0..tensor.experts() * tensor.columns()).map(|_| 1e3 * (3.0 * random.f32()).exp()).collect::<Vec<_>>(),
        )?;
        writer.write_f32(&vec![1e3; tensor.experts()])?;
    }
    writer.finish().map(drop)
}
