//! Tokenizers, chat templates and stop tokens.
//!
//! Lists of ids are what transformers 5.27 gives for the same folder, or llama.cpp for the same metadata.

use quantloom::gguf::Value;
use quantloom::{Head, Runtime, Source, Text};
use serde_json::json;

use crate::harness::{DENSE, Folder, GgufFile, MOE, PROSE, Scratch, fixture};

const STOCK: &str = "--bits 4 --method stock";
const SAMPLE: &str = "<|im_start|>the  12<|im_end|><think><new> e\u{301}";
const SAMPLE_IDS: [u32; 16] = [601, 83, 257, 220, 220, 16, 17, 602, 609, 27, 77, 410, 29, 220, 127, 102];
/// With `<new>` as a token.
const IDS_WITH_NEW: [u32; 13] = [601, 83, 257, 220, 220, 16, 17, 602, 609, 611, 220, 127, 102];

fn text_of(path: &std::path::Path) -> Text {
    Text::of(&Source::open(path, &Head::Keep, &Runtime::default()).unwrap()).unwrap()
}

fn stop_tokens(build: &Folder) -> [&serde_json::Value; 2] {
    [&build.config()["eos_token_id"], &build.json["generation_config"]["eos_token_id"]]
}

#[test]
fn a_gguf_alone_gives_the_original_tokens_and_prompt() {
    let sample = std::fs::read_to_string(fixture(PROSE)).unwrap()
        + "<|im_start|>user\ne\u{301}té  12345<think>\r\n\n 日本語<|endoftext|>";
    let messages = [json!({"role": "user", "content": "a < b"})];
    for (file, original) in [(MOE, "qwen35moe/hf"), (DENSE, "qwen35/hf"), ("@kolibri/gguf", "kolibri/hf")] {
        let scratch = Scratch::new();
        scratch.run(&format!("convert {file} -o out {STOCK}"));
        let (ours, theirs) = (text_of(&scratch.path("out")), text_of(&fixture(original)));
        assert_eq!(ours.encode(&sample).unwrap(), theirs.encode(&sample).unwrap());
        assert_eq!(ours.render(&messages, None, true).unwrap(), theirs.render(&messages, None, true).unwrap());
    }
}

#[test]
fn every_stop_token_is_listed_in_both_configs() {
    let (scratch, mut model) = (Scratch::new(), Folder::llama(&json!({"eos_token_id": 605})));
    model.edit("generation_config")["eos_token_id"] = json!(600);
    model.save(&scratch.path("m"));
    assert_eq!(stop_tokens(&scratch.build("a", &format!("m {STOCK}"))), [&json!([600, 605, 602]); 2]);

    let mut file = GgufFile::load(&fixture(DENSE));
    file.set("tokenizer.ggml.eot_token_id", Value::U32(544));
    file.save(&scratch.path("m.gguf"));
    assert_eq!(stop_tokens(&scratch.build("b", &format!("m.gguf {STOCK}"))), [&json!([542, 544, 540]); 2]);

    file.set("tokenizer.ggml.pre", "novel".into());
    file.save(&scratch.path("m.gguf"));
    scratch.refuses(&format!("convert m.gguf -o c {STOCK}"), &["tokenizer.ggml.pre", "novel"]);
}

#[test]
fn a_template_in_its_own_file_renders_as_in_transformers() {
    let (scratch, mut model) = (Scratch::new(), Folder::llama(&json!({})));
    model.edit("tokenizer_config")["chat_template"] = json!(null);
    let template = "\u{feff}{% for m in messages %}\r\n  {% if m.role.startswith('u') %}\r\n{{ m.content.strip() }}\r\n  {% endif %}\r\n{% endfor %}{{ tools[0] | tojson }}{{ eos_token }}";
    model.texts.insert("chat_template.jinja".into(), template.into());
    model.save(&scratch.path("m"));
    let build = scratch.build("out", &format!("m {STOCK}"));
    assert_eq!(build.json["tokenizer_config"]["chat_template"], build.texts["chat_template.jinja"]);
    let (messages, tools) = ([json!({"role": "User", "content": " hi "})], [json!({"z": "<é>", "a": [1, null]})]);
    let rendered = text_of(&scratch.path("out")).render(&messages, Some(&tools), true).unwrap();
    assert_eq!(rendered, "hi\n{\"z\": \"<é>\", \"a\": [1, null]}<|im_end|>");
}

/// Saves `model` as `m` and converts it to `out`. Both must cut [`SAMPLE`] into `ids`.
#[track_caller]
fn build_with_ids(model: &Folder, ids: &[u32]) -> Folder {
    let scratch = Scratch::new();
    model.save(&scratch.path("m"));
    let build = scratch.build("out", &format!("m {STOCK}"));
    for folder in ["m", "out"] {
        assert_eq!(text_of(&scratch.path(folder)).encode(SAMPLE).unwrap(), ids, "in {folder}");
    }
    build
}

/// The ids from a build's tokenizer.json alone, with any that it puts around a text.
fn ids_from_definition(build: &Folder, text: &str) -> Vec<u32> {
    let tokenizer = tokenizers::from_str(&build.json["tokenizer"].to_string()).unwrap();
    let mut options = tokenizers::EncodeOptions::default();
    options.add_special_tokens = true;
    tokenizer.encode(text, &options).wait().unwrap()[0].ids().to_vec()
}

fn llama_with(settings: serde_json::Value) -> Folder {
    let mut model = Folder::llama(&json!({}));
    model.edit("tokenizer_config").as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    model
}

#[test]
fn tokens_listed_only_in_the_config_get_one_id_each() {
    let mut model = Folder::llama(&json!({}));
    model.edit("tokenizer")["added_tokens"] = json!([]);
    model.json.remove("generation_config");
    let build = build_with_ids(&model, &SAMPLE_IDS);
    assert_eq!(ids_from_definition(&build, SAMPLE), SAMPLE_IDS);
    assert_eq!(stop_tokens(&build), [&json!([602]); 2]);

    build_with_ids(&llama_with(json!({"extra_special_tokens": {"x_token": "<new>"}})), &IDS_WITH_NEW);
    build_with_ids(&llama_with(json!({"additional_special_tokens": ["<new>"]})), &IDS_WITH_NEW);
}

#[test]
fn tokens_listed_only_in_the_older_files_get_one_id_each() {
    let mut model = Folder::llama(&json!({}));
    model.edit("tokenizer")["added_tokens"] = json!([]);
    model.json.remove("generation_config");
    let listed = model.edit("tokenizer_config").as_object_mut().unwrap().remove("added_tokens_decoder").unwrap();
    let ids = listed
        .as_object()
        .unwrap()
        .iter()
        .map(|(id, token)| (token["content"].as_str().unwrap().to_owned(), json!(id.parse::<u32>().unwrap())));
    model.json.insert("added_tokens".into(), ids.collect());
    model.json.insert("special_tokens_map".into(), json!({"eos_token": {"content": "<new>", "rstrip": true}}));
    assert_eq!(stop_tokens(&build_with_ids(&model, &IDS_WITH_NEW)), [&json!([611]); 2]);
}

#[test]
fn a_vocabulary_and_merges_stand_in_for_tokenizer_json() {
    let mut model = llama_with(json!({"add_bos_token": true, "bos_token": "<|endoftext|>"}));
    let with_definition = build_with_ids(&model, &SAMPLE_IDS);
    assert_eq!(ids_from_definition(&with_definition, SAMPLE), SAMPLE_IDS, "the flag counts only without the file");

    let bpe = model.json.remove("tokenizer").unwrap()["model"].take();
    let merges: Vec<[String; 2]> = serde_json::from_value(bpe["merges"].clone()).unwrap();
    let lines: String = merges.iter().map(|merge| merge.join(" ") + "\r\n").collect();
    model.json.insert("vocab".into(), bpe["vocab"].clone());
    model.texts.insert("merges.txt".into(), format!("\u{feff}#version: 0.2\r\n{lines}\r\n"));
    let build = build_with_ids(&model, &SAMPLE_IDS);
    assert_eq!(ids_from_definition(&build, SAMPLE), [&[600], &SAMPLE_IDS[..]].concat());
}

#[test]
fn the_class_and_its_settings_decide_how_text_is_cut() {
    let model = llama_with(json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true}));
    build_with_ids(&model, &[601, 261, 220, 220, 16, 17, 602, 609, 263, 77, 410, 29, 325, 136, 223]);

    let start = [27, 91, 345, 62, 308, 437, 91, 29];
    let end = [27, 91, 345, 62, 68, 273, 91, 29];
    let ids = [&start, &SAMPLE_IDS[1..7], &end, &SAMPLE_IDS[8..]].concat();
    build_with_ids(&llama_with(json!({"split_special_tokens": true})), &ids);
}

#[test]
fn a_tokenizer_that_needs_no_change_keeps_its_bytes() {
    let scratch = Scratch::new();
    scratch.run(&format!("convert @qwen35/hf -o out {STOCK}"));
    assert_eq!(scratch.read("out/tokenizer.json"), scratch.read("@qwen35/hf/tokenizer.json"));
}

#[test]
fn what_would_change_tokens_unseen_is_refused_by_name() {
    let own_code = json!({"tokenizer_class": "YiTokenizer", "auto_map": {"AutoTokenizer": ["yi.YiTokenizer", null]}});
    for (settings, word) in [
        (own_code, "auto_map"),
        (json!({"tokenizer_class": "T5Tokenizer"}), "T5Tokenizer"),
        (json!({"fast_tokenizer_files": ["tokenizer.4.0.json"]}), "fast_tokenizer_files"),
        (json!({"chat_template_type": "deepseek_v32"}), "chat_template_type"),
        (json!({"eos_token": 602}), "eos_token"),
    ] {
        let scratch = Scratch::new();
        llama_with(settings).save(&scratch.path("m"));
        scratch.refuses(&format!("convert m -o out {STOCK}"), &["tokenizer_config.json", word]);
    }
    let scratch = Scratch::new();
    let mut model = Folder::llama(&json!({}));
    model.json.remove("tokenizer");
    model.save(&scratch.path("m"));
    scratch.write("m/tokenizer.model", [0x0a, 0xff]);
    scratch.refuses(&format!("convert m -o out {STOCK}"), &["tokenizer.model", "SentencePiece", "save_pretrained"]);
}

/// The prompts of the model in `folder`, without tools and with.
fn prompts(scratch: &Scratch, folder: &str) -> [String; 2] {
    let text = text_of(&scratch.path(folder));
    let messages = [json!({"role": "user", "content": "hi"})];
    let tools = [json!({"name": "add"})];
    [None, Some(&tools[..])].map(|tools| text.render(&messages, tools, true).unwrap())
}

const PLAIN_TEMPLATE: &str = "{{ messages[0].content }}";
const TOOL_TEMPLATE: &str = "{{ tools[0].name }}: {{ messages[0].content }}";

#[test]
fn the_tool_template_is_carried_over_and_used_for_chats_with_tools() {
    let scratch = Scratch::new();
    Folder::llama(&json!({})).save(&scratch.path("m"));
    std::fs::create_dir(scratch.path("m/additional_chat_templates")).unwrap();
    scratch.write("m/chat_template.jinja", PLAIN_TEMPLATE);
    scratch.write("m/additional_chat_templates/tool_use.jinja", TOOL_TEMPLATE);
    scratch.write("m/additional_chat_templates/._tool_use.jinja", [0, 5, 0xff]);

    let mut file = GgufFile::load(&fixture(DENSE));
    file.set("tokenizer.chat_template", PLAIN_TEMPLATE.into());
    file.set("tokenizer.chat_template.tool_use", TOOL_TEMPLATE.into());
    file.save(&scratch.path("m.gguf"));
    for (source, build) in [("m", "a"), ("m.gguf", "b")] {
        scratch.run(&format!("convert {source} -o {build} {STOCK}"));
        assert_eq!(scratch.names(&format!("{build}/additional_chat_templates")), ["tool_use.jinja"]);
        assert_eq!(scratch.read(&format!("{build}/additional_chat_templates/tool_use.jinja")), TOOL_TEMPLATE);
        assert_eq!(prompts(&scratch, source), ["hi", "add: hi"]);
        assert_eq!(prompts(&scratch, build), ["hi", "add: hi"]);
    }
}

/// The dense oracle with BOS left to the rule and no NFC, and these tokens in the place of its last fillers.
fn gguf_with_tokens(texts: &[&str]) -> GgufFile {
    let mut file = GgufFile::load(&fixture(DENSE));
    file.metadata.retain(|key, _| key != "tokenizer.ggml.add_bos_token");
    file.set("tokenizer.ggml.bos_token_id", Value::U32(540));
    file.set("tokenizer.ggml.normalizer.nfc", Value::Bool(false));
    for (id, &text) in (560..).zip(texts) {
        list(&mut file, "tokens")[id] = text.into();
        list(&mut file, "token_type")[id] = Value::I32(1);
    }
    file
}

fn list<'a>(file: &'a mut GgufFile, key: &str) -> &'a mut Vec<Value> {
    match file.metadata.get_mut(&format!("tokenizer.ggml.{key}")) {
        Some(Value::Array(items)) => items,
        _ => panic!("no list {key}"),
    }
}

#[test]
fn splitting_rules_give_the_ids_of_llama_cpp() {
    let mut file = gguf_with_tokens(&["12", "ĠĠ", "ĠHi"]);
    list(&mut file, "merges").extend(["1 2".into(), "Ġ Ġ".into()]);
    let rules: [(&str, &[u32]); 6] = [
        ("llama3", &[540, 64, 562, 220, 220, 18, 560, 18]),
        ("smaug-bpe", &[64, 359, 72, 220, 220, 18, 560, 18]),
        ("refact", &[64, 359, 72, 561, 18, 16, 17, 18]),
        ("qwen2", &[64, 359, 72, 220, 220, 18, 16, 17, 18]),
        ("tekken", &[540, 64, 562, 220, 220, 18, 16, 17, 18]),
        ("deepseek-llm", &[64, 359, 72, 561, 18, 560, 18]),
    ];
    for (rule, start) in rules {
        let scratch = Scratch::new();
        file.set("tokenizer.ggml.pre", rule.into());
        file.save(&scratch.path("m.gguf"));
        let build = scratch.build("out", &format!("m.gguf {STOCK}"));
        let ids = [start, &[269, 45, 325, 136, 223]].concat();
        let text = "a Hi  3123 oN e\u{301}";
        assert_eq!(ids_from_definition(&build, text), ids, "{rule}");
        let without_bos = ids.strip_prefix(&[540]).unwrap_or(&ids);
        assert_eq!(text_of(&scratch.path("out")).encode(text).unwrap(), without_bos, "{rule}");
    }
}

#[test]
fn end_tokens_are_known_by_their_text_even_without_types() {
    let scratch = Scratch::new();
    let mut file = gguf_with_tokens(&["12", "ĠĠ", "ĠHi", "</s>", "<|fim_pad|>", "<|eot_id|>"]);
    file.metadata.retain(|key, _| key != "tokenizer.ggml.token_type");
    file.save(&scratch.path("m.gguf"));
    let build = scratch.build("out", &format!("m.gguf {STOCK}"));
    assert_eq!(stop_tokens(&build), [&json!([542, 540, 563, 564, 565]); 2]);
    assert_eq!(ids_from_definition(&build, "a</s><|im_end|><think>"), [64, 563, 542, 27, 372, 259, 74, 29]);
}

#[test]
fn a_prompt_from_a_gguf_that_adds_bos_starts_with_it_once() {
    for (template, prompt) in [
        ("{{ messages[0].content }}", "<|endoftext|>hi"),
        ("{{ bos_token }}{{ messages[0].content }}", "<|endoftext|>hi"),
        ("{{ '<|endoftext|>' }}{{ messages[0].content }}", "<|endoftext|>hi"),
        ("{{ messages[0].content }}<|endoftext|>\n", "<|endoftext|>hi<|endoftext|>"),
    ] {
        let scratch = Scratch::new();
        let mut file = gguf_with_tokens(&[]);
        file.set("tokenizer.ggml.add_bos_token", Value::Bool(true));
        file.set("tokenizer.chat_template", template.into());
        file.save(&scratch.path("m.gguf"));
        assert_eq!(prompts(&scratch, "m.gguf"), [prompt; 2], "{template}");
    }
}
