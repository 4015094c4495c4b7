//! Plain text and chats, for calibration and for scoring.

use std::io::Write;
use std::process::Stdio;

use quantloom::checkpoint::sha256;
use quantloom::{Head, Runtime, Source, Text, Trial};
use serde_json::{Value, json};
use wait4::Wait4;

use crate::harness::{Folder, PROSE, Scratch, assert_noted, fixture, number};

const MODEL: &str = "@qwen35/hf";
const BOS: u32 = 540;

fn open(scratch: &Scratch, model: &str) -> Source {
    Source::open(scratch.path(model), &Head::Keep, &Runtime::default()).unwrap()
}

fn save_with_template(scratch: &Scratch, mut model: Folder, template: &str) {
    model.texts.insert("chat_template.jinja".into(), template.into());
    model.save(&scratch.path("m"));
}

fn scored_text(scratch: &Scratch, model: &str, file: &str) -> Value {
    scratch.run(&format!("score {model} {model} --text {file} --windows 1 --length 24 --receipt r.json"));
    serde_json::from_str::<Value>(&scratch.read("r.json")).unwrap()["cases"][0]["text"].clone()
}

#[test]
fn chats_are_scored_through_the_template_whatever_their_file_is_called() {
    let scratch = Scratch::new();
    let long = "the river and the town ".repeat(9);
    scratch.write("rendered.txt", format!("<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n{long}"));
    let expected = scored_text(&scratch, MODEL, "rendered.txt");
    let record = json!({"conversations": [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": long}]});
    for (name, file) in [("a.jsonl", record.clone()), ("b.JSON", json!([record])), ("c.txt", record)] {
        scratch.write(name, file.to_string());
        assert_eq!(scored_text(&scratch, MODEL, name), expected, "{name}");
    }
}

#[test]
fn a_suite_stays_a_suite_whatever_its_file_is_called() {
    let scratch = Scratch::new();
    let case = |split, count: u32| json!({"id": split, "language": "en", "split": split, "tokens": Vec::from_iter(0..count), "target": []});
    scratch.write("s.txt", json!({"cases": [case("calibration", 40), case("heldout", 90)], "version": 1}).to_string());
    assert_eq!(scratch.run(&format!("calibrate {MODEL} --calibration s.txt -o i.gguf"))["tokens"], 41);
    scratch.refuses(&format!("score {MODEL} {MODEL} --text s.txt"), &["s.txt", "--suite"]);
}

#[test]
fn a_template_that_drops_tools_or_refuses_the_built_in_chats_is_named() {
    let scratch = Scratch::new();
    let call = json!({"function": {"name": "f", "arguments": {}}});
    let messages = json!([{"role": "assistant", "content": scratch.read(PROSE), "tool_calls": [call]}]);
    scratch.write("chats.jsonl", json!({"messages": messages, "tools": [{"name": "f"}]}).to_string());
    let result = scratch.run(&format!("calibrate {MODEL} --calibration chats.jsonl --tokens 64 -o i.gguf"));
    assert_noted(&result, "chats.jsonl: the model's chat template drops `tools`");
    assert_noted(&result, "chats.jsonl: the model's chat template drops `tool_calls`");

    save_with_template(&scratch, Folder::llama(&json!({})), "{{ raise_exception('not today') }}");
    assert_noted(&scratch.run("calibrate m --tokens 64 -o i.gguf"), "10 of its chats are read as prose");
    scratch.refuses("calibrate m --calibration chats.jsonl -o i.gguf", &["chats.jsonl", "line 1", "not today"]);
}

#[test]
fn every_window_starts_with_one_bos() {
    let scratch = Scratch::new();
    let mut model = Folder::llama(&json!({}));
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    model.edit("tokenizer")["post_processor"] = json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [BOS], "tokens": ["<|endoftext|>"]}},
    });
    model.edit("tokenizer_config")["bos_token"] = json!("<|endoftext|>");
    model.edit("tokenizer_config")["add_bos_token"] = json!(true);
    save_with_template(&scratch, model, "{{ bos_token }}{{ messages[0].content }}");
    let text = Text::of(&open(&scratch, "m")).unwrap();

    // llama-perplexity puts BOS before the text, and in the place of each later window's first token.
    let mut whole = [vec![BOS], text.encode(&scratch.read(PROSE)).unwrap()].concat();
    whole[8] = BOS;
    let trial = Trial::of_text(&text, &fixture(PROSE), 2, 8).unwrap();
    assert_eq!([&trial.cases[0].tokens[..], &trial.cases[1].tokens], [&whole[..8], &whole[8..16]]);

    let prose = scratch.read(PROSE);
    let chats = prose.split(' ').map(|word| format!("{}\n", json!({"prompt": word, "completion": ""})));
    scratch.write("chats.jsonl", chats.collect::<String>());
    let scored = Trial::of_text(&text, &scratch.path("chats.jsonl"), 40, 8).unwrap();
    let mut windows: Vec<_> = scored.cases.into_iter().map(|case| case.tokens).collect();
    let tokenizer = quantloom_text::Tokenizer::new(&scratch.read("m/tokenizer.json"), &json!({})).unwrap();
    let request =
        quantloom_text::Request { tokens: 4096, coverage: quantloom_text::Coverage::Spread, short_share: 0.5 };
    let tokens = text.encode(&prose.replace(' ', "<|endoftext|>")).unwrap();
    let selection = quantloom_text::Selection::of_general(&tokenizer, &tokens, &request);
    assert!(selection.windows.len() > 16);
    windows.extend(selection.windows.into_iter().chain(selection.held_back));
    for window in windows {
        assert!(window[0] == BOS && window.get(1) != Some(&BOS), "{window:?}");
    }
}

#[test]
fn a_poor_text_still_beats_stock_rounding_and_reports_an_honest_kl() {
    let scratch = Scratch::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let page: String = include_str!("../calibrate/texts/calibration.txt").chars().take(300).collect();
    scratch.write("word", "river ".repeat(3000));
    scratch.write("page", page.repeat(40));
    scratch.write("digits", String::from_iter((0..9000).map(|_| rng.digit(10))));
    scratch.write("script", String::from_iter((0..3000).map(|_| rng.char('一'..='龥'))));
    let kl = |build: &str| {
        number(&scratch.run(&format!("score {MODEL} {build} --text {PROSE} --windows 2"))["candidates"][0]["kl"])
    };
    scratch.run(&format!("convert {MODEL} -o stock --bits 4 --method stock"));
    let stock = kl("stock");
    for text in ["word", "page", "digits", "script"] {
        let built = scratch.run(&format!("convert {MODEL} -o {text}.out --bits 4 --calibration {text} --tokens 4096"));
        assert_noted(&built, "come from the built-in text");
        let found = kl(&format!("{text}.out"));
        assert!(found < stock, "{text}: {found} against {stock}");
        assert!(number(&built["measured_kl"]) > found / 3.0, "{text}: {} for {found}", built["measured_kl"]);
    }
    let imatrix = scratch.run(&format!("calibrate {MODEL} --calibration word --tokens 512 -o i.gguf"));
    assert_noted(&imatrix, "come from the built-in text");
}

#[test]
fn a_pipe_gives_the_same_build_and_is_recorded_as_what_it_was() {
    let scratch = Scratch::new();
    let line = format!("convert {MODEL} --bits 4 --tokens 64 --calibration");
    let mut command = scratch.command(&format!("{line} /dev/stdin -o piped"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let prose = scratch.read(PROSE);
    child.stdin.take().unwrap().write_all(prose.as_bytes()).unwrap();
    assert!(child.wait().unwrap().success());
    let piped = Folder::load(&scratch.path("piped"));
    assert!(
        piped.tensors == scratch.build("filed", &format!("{MODEL} --bits 4 --tokens 64 --calibration {PROSE}")).tensors
    );
    assert_eq!(piped.json["quantloom"]["calibration"]["file"]["sha256"], sha256(prose.as_bytes()));
}

/// Writes `middle` again and again, so that this process stays small: a child starts with its parent's peak.
fn write_large(scratch: &Scratch, name: &str, [start, middle, end]: [&str; 3], megabytes: usize) {
    let mut file = std::io::BufWriter::new(std::fs::File::create(scratch.path(name)).unwrap());
    let middles = std::iter::repeat_n(middle, megabytes * 1_000_000 / middle.len());
    for piece in [start].into_iter().chain(middles).chain([end]) {
        file.write_all(piece.as_bytes()).unwrap();
    }
}

#[test]
fn large_files_and_long_lines_take_no_more_memory_than_small_ones() {
    if std::env::var_os("QUANTLOOM_TEST_RUNNER").is_some() {
        // The peak would be the emulator's.
        return;
    }
    let scratch = Scratch::new();
    let prose = scratch.read(PROSE);
    let line = prose.replace(['\n', '"', '\\'], " ");
    let record = format!("{},", json!({"prompt": "Go on.", "completion": line}));
    let message = r#"{"role": "user", "content": "a"}"#;
    write_large(&scratch, "plain.txt", ["", &prose, ""], 100);
    write_large(&scratch, "word.txt", ["", "aaaaaaaaaa", ""], 20);
    write_large(&scratch, "line.jsonl", [r#"{"messages": [{"role": "user", "content": ""#, &line, r#""}]}"#], 20);
    write_large(&scratch, "turns.jsonl", [r#"{"messages": ["#, &format!("{message},"), &format!("{message}]}}")], 20);
    write_large(&scratch, "array.json", ["[", &record, r#""end"]"#], 40);
    let peak = |line: &str| {
        let mut command = scratch.command(&format!("{line} --max-memory 150MiB --threads 2"));
        let usage = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap().wait4().unwrap();
        assert!(usage.status.success(), "{line}");
        usage.rusage.maxrss
    };
    for file in ["plain.txt", "word.txt", "line.jsonl", "turns.jsonl", "array.json"] {
        for line in [
            format!("convert {MODEL} -o out --force --bits 4 --tokens 512 --calibration {file}"),
            format!("score {MODEL} {MODEL} --windows 1 --text {file}"),
        ] {
            let found = peak(&line);
            let inherited = peak("completions bash");
            assert!(found <= inherited.max(150 << 20), "{line}: {} MiB", found >> 20);
        }
    }

    std::fs::File::create(scratch.path("huge.txt")).unwrap().set_len(1 << 30).unwrap();
    scratch.refuses(&format!("calibrate {MODEL} --calibration huge.txt -o i.gguf"), &["huge.txt", "256 MiB"]);
}
