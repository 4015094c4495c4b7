//! Tokenizers, chat templates and stop tokens.

use quantloom::gguf::Value;
use quantloom::{Head, Runtime, Source, Text};
use serde_json::json;

use crate::harness::{DENSE, Folder, GgufFile, MOE, PROSE, Scratch, fixture};

const STOCK: &str = "--bits 4 --method stock";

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
