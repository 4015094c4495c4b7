//! GGUFs made here the way llama.cpp's converter makes them must convert like the tensors that they came from.

use ndarray::{ArrayD, Axis, Slice};
use quantloom::arch::{Model, Weights};
use quantloom::gguf::Value;
use quantloom::{Head, Runtime, Source, Statistics};
use serde_json::json;

use crate::harness::{DENSE, Folder, GgufFile, MOE, Scratch, fixture};

const STOCK: &str = "--bits 8 --group 32 --method stock";

/// From `first` on along `axis`: views each run as `[outer, inner, width]`, and swaps the first two.
fn swap(array: &mut ArrayD<f32>, axis: usize, first: usize, [outer, inner, width]: [usize; 3]) {
    let sources = (first..array.len_of(Axis(axis))).step_by(outer * inner * width).flat_map(|run| {
        (0..inner)
            .flat_map(move |i| (0..outer).flat_map(move |o| (0..width).map(move |w| run + (o * inner + i) * width + w)))
    });
    let moved = array.select(Axis(axis), &sources.collect::<Vec<_>>());
    array.slice_axis_mut(Axis(axis), Slice::from(first..)).assign(&moved);
}

/// A GGUF of `folder` with the dense oracle's tokenizer, these keys, and `transform` applied to each tensor.
fn to_gguf(
    folder: &Folder,
    architecture: &str,
    keys: &[(&str, f32)],
    transform: impl Fn(&str, &mut ArrayD<f32>),
) -> GgufFile {
    let mut file = GgufFile { metadata: GgufFile::load(&fixture(DENSE)).metadata, ..GgufFile::default() };
    file.set("general.architecture", architecture.into());
    for &(key, value) in keys {
        file.set(
            &format!("{architecture}.{key}"),
            if value.fract() == 0.0 { Value::U32(value as u32) } else { Value::F32(value) },
        );
    }
    for tensor in Model::from_config(folder.config()).unwrap().tensors() {
        let shape: Vec<usize> = tensor.shape.iter().copied().filter(|&size| size > 1).collect();
        let mut array = ArrayD::from_shape_vec(shape.clone(), folder.tensors[&tensor.name].values()).unwrap();
        transform(&tensor.gguf_name, &mut array);
        file.tensors.insert(tensor.gguf_name.clone(), (shape, array.into_iter().collect()));
    }
    file
}

const LLAMA_KEYS: [(&str, f32); 8] = [
    ("block_count", 2.0),
    ("context_length", 512.0),
    ("embedding_length", 64.0),
    ("feed_forward_length", 128.0),
    ("attention.head_count", 4.0),
    ("attention.head_count_kv", 2.0),
    ("attention.layer_norm_rms_epsilon", 1e-5),
    ("rope.freq_base", 500_000.0),
];

fn interleave_rotary_halves(name: &str, array: &mut ArrayD<f32>) {
    if name.contains(".attn_q.") || name.contains(".attn_k.") {
        swap(array, 0, 0, [2, 8, 1]);
    }
}

/// Converts both, checks that the tensors agree, and returns the build from the GGUF.
fn assert_same_build(scratch: &Scratch, folder: &Folder, file: &GgufFile) -> Folder {
    folder.save(&scratch.path("hf"));
    file.save(&scratch.path("m.gguf"));
    let build = scratch.build("from-gguf", &format!("m.gguf {STOCK} --force"));
    build.assert_same_tensors(&scratch.build("from-hf", &format!("hf {STOCK} --force")));
    build
}

#[test]
fn llama_with_fewer_kv_heads_gets_q_and_k_back_joined_or_not() {
    let (scratch, folder) = (Scratch::new(), Folder::llama(&json!({"attention_bias": true})));
    let mut file = to_gguf(&folder, "llama", &LLAMA_KEYS, interleave_rotary_halves);
    let config = assert_same_build(&scratch, &folder, &file).config().clone();
    assert_eq!(
        [&config["rope_theta"], &config["rms_norm_eps"], &config["tie_word_embeddings"]],
        [&json!(5e5), &json!(1e-5), &json!(false)]
    );

    let parts = ["q", "k", "v"].map(|x| file.tensors.remove(&format!("blk.1.attn_{x}.weight")).unwrap().1);
    file.tensors.insert("blk.1.attn_qkv.weight".into(), (vec![128, 64], parts.concat()));
    assert_same_build(&scratch, &folder, &file);
}

#[test]
fn granite_keeps_its_multipliers_and_splits_joined_experts() {
    let changes = json!({
        "model_type": "granitemoe", "num_local_experts": 3, "num_experts_per_tok": 2, "tie_word_embeddings": true,
        "embedding_multiplier": 12, "residual_multiplier": 0.22, "attention_multiplier": 0.015625, "logits_scaling": 6,
    });
    let keys = [
        ("expert_count", 3.0),
        ("expert_used_count", 2.0),
        ("embedding_scale", 12.0),
        ("residual_scale", 0.22),
        ("attention.scale", 0.015625),
        ("logit_scale", 6.0),
    ];
    let folder = Folder::llama(&changes);
    let mut file = to_gguf(&folder, "granitemoe", &[&LLAMA_KEYS[..], &keys].concat(), interleave_rotary_halves);
    let [gate, up] = ["gate", "up"].map(|x| file.tensors.remove(&format!("blk.0.ffn_{x}_exps.weight")).unwrap().1);
    let joined = gate.chunks(128 * 64).zip(up.chunks(128 * 64)).flat_map(|(gate, up)| [gate, up].concat()).collect();
    file.tensors.insert("blk.0.ffn_gate_up_exps.weight".into(), (vec![3, 256, 64], joined));
    let build = assert_same_build(&Scratch::new(), &folder, &file);
    changes.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&build.config()[key], value, "{key}"));
}

#[test]
fn value_heads_return_to_their_order_in_weights_and_imatrix() {
    for (keys, values, width) in [(2, 6, 32), (3, 6, 16), (4, 4, 24), (1, 2, 48)] {
        let (scratch, mut config) = (Scratch::new(), Folder::load(&fixture("qwen35/hf")).config().clone());
        let text = &mut config["text_config"];
        (text["linear_num_key_heads"], text["linear_num_value_heads"], text["linear_value_head_dim"]) =
            (json!(keys), json!(values), json!(width));
        let (folder, heads) = (Folder::random(config), |width| [keys, values / keys, width]);
        let sizes = [
            ("ssm.group_count", keys as f32),
            ("ssm.time_step_rank", values as f32),
            ("ssm.inner_size", (values * width) as f32),
        ];
        let file = to_gguf(&folder, "qwen35", &sizes, |name, array| match name.split('.').nth(2).unwrap_or_default() {
            "attn_qkv" | "ssm_conv1d" => swap(array, 0, 2 * keys * 32, heads(width)),
            "attn_gate" => swap(array, 0, 0, heads(width)),
            "ssm_alpha" | "ssm_beta" | "ssm_dt" => swap(array, 0, 0, heads(1)),
            "ssm_out" => swap(array, 1, 0, heads(width)),
            "ssm_a" => {
                array.mapv_inplace(|a_log| -a_log.exp());
                swap(array, 0, 0, heads(1));
            }
            _ => {}
        });
        assert_same_build(&scratch, &folder, &file);

        let rising: Vec<f32> = (1..=values * width).map(|column| column as f32).collect();
        let mut dealt = ArrayD::from_shape_vec(vec![rising.len()], rising.clone()).unwrap();
        swap(&mut dealt, 0, 0, heads(width));
        let entry = [("in_sum2", (vec![rising.len()], dealt.into_iter().collect())), ("counts", (vec![1], vec![1.0]))];
        GgufFile {
            tensors: entry.map(|(part, array)| (format!("blk.0.ssm_out.weight.{part}"), array)).into(),
            ..GgufFile::default()
        }
        .save(&scratch.path("i.gguf"));
        let source = Source::open(scratch.path("hf"), &Head::Keep, &Runtime::default()).unwrap();
        let tensor = source.model().tensors().iter().find(|tensor| tensor.gguf_name == "blk.0.ssm_out.weight").unwrap();
        assert_eq!(
            Statistics::open(&scratch.path("i.gguf")).unwrap().importance(tensor).unwrap().unwrap().mean_squares(0),
            Some(rising)
        );
    }
}

#[test]
fn rope_frequency_factors_become_a_scaling_or_are_refused() {
    let (scratch, mut file) =
        (Scratch::new(), to_gguf(&Folder::llama(&json!({})), "llama", &LLAMA_KEYS, interleave_rotary_halves));
    // Llama 3.1's factors for a head of 16: wavelengths under 2048 are kept, those over 8192 stretched 8 times.
    let mut factors = vec![1.0, 1.0, 1.0, 1.0, 2.694_530_2, 8.0, 8.0, 8.0];
    file.tensors.insert("rope_freqs.weight".into(), (vec![8], factors.clone()));
    file.save(&scratch.path("m.gguf"));
    let scaling = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192});
    assert_eq!(scratch.build("out", &format!("m.gguf {STOCK}")).config()["rope_scaling"], scaling);

    factors[1] = 3.0;
    file.tensors.insert("rope_freqs.weight".into(), (vec![8], factors));
    file.save(&scratch.path("m.gguf"));
    scratch.refuses(&format!("convert m.gguf -o other {STOCK}"), &["rope_freqs.weight"]);
}

#[test]
fn rope_settings_go_where_each_loader_reads_them() {
    let scratch = Scratch::new();
    let nested =
        json!({"rope_theta": null, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 7e4}});
    Folder::llama(&nested).save(&scratch.path("llama"));
    let config = scratch.build("a", &format!("llama {STOCK}")).config().clone();
    assert_eq!(
        (&config["rope_theta"], &config["rope_scaling"]),
        (&json!(7e4), &json!({"rope_type": "linear", "factor": 2.0}))
    );
    let rope = scratch.build("b", &format!("{DENSE} {STOCK}")).config()["text_config"]["rope_parameters"].clone();
    assert_eq!(
        rope,
        json!({"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]})
    );
}

/// Both GGUFs must give one build.
fn assert_alike(one: &GgufFile, other: &GgufFile) {
    let scratch = Scratch::new();
    let [one, other] = [("one", one), ("other", other)].map(|(name, file)| {
        file.save(&scratch.path(&format!("{name}.gguf")));
        scratch.build(name, &format!("{name}.gguf {STOCK}"))
    });
    one.assert_same_tensors(&other);
}

#[test]
fn ollamas_qwen35_equals_llama_cpps_with_its_head() {
    let original = GgufFile::load(&fixture(MOE));
    let mut ollama = GgufFile { metadata: original.metadata.clone(), ..GgufFile::default() };
    let Value::U32(kv_heads) = original.metadata["qwen35moe.attention.head_count_kv"] else { panic!("no KV heads") };
    let sections = original.metadata["qwen35moe.rope.dimension_sections"].clone();
    let Value::Array(sections) = sections else { panic!("no sections") };
    for key in ["nextn_predict_layers", "attention.recurrent_layers"] {
        ollama.metadata.remove(&format!("qwen35moe.{key}"));
    }
    ollama.set("qwen35moe.block_count", Value::U32(4));
    ollama.set("qwen35moe.feed_forward_length", Value::U32(0));
    ollama.set("qwen35moe.attention.head_count_kv", Value::Array([0, 0, 0, kv_heads].map(Value::U32).into()));
    ollama.set("qwen35moe.rope.dimension_sections", Value::Array(sections[..3].into()));
    ollama.tensors.insert("v.blk.0.attn_q.bias".into(), (vec![1], vec![0.0]));
    let head_names = [
        ("blk.4.nextn.eh_proj", "mtp.fc"),
        ("blk.4.nextn.enorm", "mtp.pre_fc_norm_embedding"),
        ("blk.4.nextn.hnorm", "mtp.pre_fc_norm_hidden"),
        ("blk.4.nextn.shared_head_norm", "mtp.norm"),
        ("blk.4", "mtp.layers.0"),
        ("ssm_dt.bias", "ssm_dt"),
    ];
    for (name, (shape, mut values)) in original.tensors.clone() {
        if name.starts_with("blk.4.") && name.ends_with("norm.weight") {
            values.iter_mut().for_each(|value| *value -= 1.0);
        }
        let name = head_names.iter().fold(name, |name, (theirs, ollamas)| name.replace(theirs, ollamas));
        ollama.tensors.insert(name, (shape, values));
    }
    assert_alike(&ollama, &original);
}

#[test]
fn a_ggufs_scales_are_applied_to_each_matrix_and_expert() {
    let original = GgufFile::load(&fixture("granite/gguf"));
    let mut scaled = original.clone();
    for (module, factors) in [("blk.0.attn_q", &[4.0][..]), ("blk.1.ffn_down_exps", &[0.5, 2.0, 1.0, 4.0, 8.0, 0.25])] {
        let (_, values) = scaled.tensors.get_mut(&format!("{module}.weight")).unwrap();
        let per_factor = values.len() / factors.len();
        values.iter_mut().enumerate().for_each(|(index, value)| *value /= factors[index / per_factor]);
        for part in ["scale", "input_scale"] {
            scaled.tensors.insert(format!("{module}.{part}"), (vec![factors.len()], factors.into()));
        }
    }
    assert_alike(&scaled, &original);
}

#[test]
fn a_bias_that_a_gguf_leaves_out_is_zero_and_an_unknown_tensor_is_refused() {
    let mut zeroed = GgufFile::load(&fixture("llama/gguf"));
    let mut without = zeroed.clone();
    for name in ["blk.0.attn_q.bias", "blk.1.attn_output.bias", "blk.0.ffn_up.bias"] {
        zeroed.tensors.get_mut(name).unwrap().1.fill(0.0);
        without.tensors.remove(name);
    }
    assert_alike(&without, &zeroed);

    let scratch = Scratch::new();
    without.tensors.insert("blk.0.attn_sinks.weight".into(), (vec![4], vec![0.0; 4]));
    without.save(&scratch.path("m.gguf"));
    scratch.refuses(&format!("convert m.gguf -o out {STOCK}"), &["blk.0.attn_sinks.weight"]);
}
