//! Templates, layouts, reading and the choice of windows, on a tiny model's tokenizer.

use std::collections::HashSet;
use std::io::Read;

use quantloom_text::{Coverage, Error, Reader, Request, Selection, Tokenizer, Weakness};
use serde_json::json;

const TOKENIZER: &str = include_str!("../../../fixtures/qwen35/hf/tokenizer.json");
const PROSE: &str = include_str!("../../../fixtures/prose.txt");
const GENERAL: &str = include_str!("../../../examples/pipeline/calibrate/texts/calibration.txt");

fn tokenizer(template: &str) -> Tokenizer {
    Tokenizer::new(TOKENIZER, &json!({"chat_template": template})).unwrap()
}

fn read(tokenizer: &Tokenizer, bytes: impl Read, coverage: Coverage) -> Result<String, Error> {
    let excerpt = Reader::new(bytes)?.excerpt(tokenizer, coverage, 512)?;
    tokenizer.decode(&excerpt.tokens(tokenizer, usize::MAX)?)
}

#[cfg(feature = "templates")]
mod chats {
    use quantloom_text::{Chat, Omission, Rendered};
    use serde_json::Value;

    use super::*;

    const TURNS: &str = "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}";

    fn render(template: &str, chat: Value) -> Rendered {
        tokenizer(template).render(&serde_json::from_value(chat).unwrap(), false).unwrap()
    }

    fn calling(arguments: Value) -> Value {
        let call = json!({"type": "function", "function": {"name": "f", "arguments": arguments}});
        json!({"messages": [{"role": "assistant", "content": null, "tool_calls": [call]}], "tools": [{"name": "f"}]})
    }

    /// The file holds what transformers 5.27 wrote for each template.
    #[test]
    fn templates_render_as_in_transformers() {
        let truth: Value = serde_json::from_str(include_str!("transformers.json")).unwrap();
        let chat = json!({"messages": [truth["message"]]});
        for pair in truth["renderings"].as_array().unwrap() {
            let template = format!("{{% set m = messages[0] %}}{}", pair[0].as_str().unwrap());
            assert_eq!(render(&template, chat.clone()).text, pair[1], "{template}");
        }
    }

    #[test]
    fn special_tokens_and_a_fixed_date_are_variables() {
        let template = "{{ sep_token }}{{ image_token }}{{ strftime_now('%a %-m/%d %b %Y %%d') }}";
        let config = json!({
            "chat_template": template, "sep_token": {"content": "<s>"}, "extra_special_tokens": {"image_token": "<i>"},
        });
        let rendered = Tokenizer::new(TOKENIZER, &config).unwrap().render(&Chat::default(), false).unwrap();
        assert_eq!(rendered.text, "<s><i>Wed 1/15 Jan 2025 %d");
    }

    #[test]
    fn content_in_parts_or_null_is_its_text() {
        let parts = json!([{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]);
        let chat = json!({"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": null}]});
        for content in ["'' + m.content", "m.content", "m.content if m.content is string"] {
            let template = format!("{{% for m in messages %}}[{{{{ {content} }}}}]{{% endfor %}}");
            assert_eq!(render(&template, chat.clone()).text, "[one two][]", "{content}");
        }
        let own_way = "{{ messages[0].content | map(attribute='text') | join('/') }}";
        assert_eq!(render(own_way, chat).text, "one /two");
    }

    #[test]
    fn arguments_take_the_form_that_the_template_needs() {
        let show = |body: &str, arguments| {
            let template = format!("{{% set a = messages[0].tool_calls[0].function.arguments %}}{body}");
            render(&template, calling(arguments)).text
        };
        assert_eq!(show("{{ a | items | list }}", json!(r#"{"k":1}"#)), "[('k', 1)]");
        assert_eq!(show("{{ a.k if a is mapping }}", json!(r#"{"k":1}"#)), "1");
        assert_eq!(show("{{ '>' + a }}", json!({"k": 1})), r#">{"k": 1}"#);
        assert_eq!(show("{{ a }}", json!(r#"{"k":1}"#)), r#"{"k":1}"#);
    }

    #[test]
    fn what_a_template_drops_is_reported() {
        let dropped = |template: &str, chat| Vec::from_iter(render(template, chat).omissions);
        let chat = calling(json!({"k": 1}));
        assert_eq!(dropped(TURNS, chat.clone()), [Omission::Tools, Omission::ToolCalls]);
        assert_eq!(dropped("{{ tools }}", chat.clone()), [Omission::ToolCalls]);
        assert_eq!(dropped("{{ tools }}{{ messages }}", chat), []);
        let parts = json!([{"type": "image"}, {"type": "text", "text": "What is it?"}]);
        assert_eq!(dropped(TURNS, json!({"messages": [{"role": "user", "content": parts}]})), [Omission::Media]);
    }

    #[test]
    fn every_layout_gives_the_same_chat() {
        let turns = [("system", "S"), ("user", "Q\n\nI"), ("assistant", "A")];
        let [system, question, answer] = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let shared = [("system", "S"), ("Human", "Q\n\nI"), ("gpt", "A")];
        let records = [
            json!({"id": 7, "messages": [system, question, answer], "text": "for another model"}),
            json!([system, question, answer]),
            json!({"conversations": shared.map(|(from, value)| json!({"from": from, "value": value})), "tools": ""}),
            json!({"system": "S", "prompt": "Q\n\nI", "completion": "A"}),
            json!({"prompt": [system, question], "completion": [answer]}),
            json!({"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": []}),
        ];
        let tokenizer = tokenizer(TURNS);
        for record in records {
            for file in [format!("{record}\n\n{record}"), format!("{:#}", json!([record, record]))] {
                let found = read(&tokenizer, file.as_bytes(), Coverage::Spread).unwrap();
                assert_eq!(found, "<system>S<user>Q\n\nI<assistant>A".repeat(2), "{file}");
            }
        }
    }

    #[test]
    fn a_bad_record_is_named() {
        let tokenizer = tokenizer("{{ raise_exception('no') }}");
        for (file, message) in [
            ("{\"text\": \"a\"}\n\n{\"prompt\": \"b\"}", "line 3: it needs \"messages\""),
            ("{\"text\": \"a\"}\n{\"text\": \"b}\n", "line 2: control character"),
            (r#"[{"text": "a"}, {"text": 5}]"#, "record 2: \"text\" must be a text"),
            (r#"[{"text": "a"}, {"text": "b"}"#, "EOF"),
            (r#"{"conversations": [{"from": "cat", "value": ""}]}"#, "message 1 of \"conversations\": its \"from\""),
            (r#"{"prompt": "a", "completion": "b"}"#, "line 1: chat template: invalid operation: no"),
            (&format!("{{\"messages\": {}", "[".repeat(100_000)), "recursion limit"),
        ] {
            let error = read(&tokenizer, file.as_bytes(), Coverage::Spread).unwrap_err();
            assert!(matches!(&error, Error::Input(cause) if cause.contains(message)), "{error}");
        }
    }
}

#[test]
fn marks_and_line_ends_change_nothing_wherever_a_block_ends() {
    let tokenizer = tokenizer("");
    let text = "éa𝄞\n".repeat(20_000);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let read = |bytes: &[u8]| read(&tokenizer, bytes, Coverage::Leading);
    assert!(read(windows.as_bytes()).unwrap() == text);
    assert!(read(&utf16).unwrap() == text);
    assert!(read(text.replace('\n', "\r").as_bytes()).unwrap() == text);
    assert!(matches!(read(b"caf\xe9 au lait"), Err(Error::Input(_))));
}

#[test]
fn text_that_only_starts_like_json_is_plain() {
    for text in ["[1] A footnote.", "{\\rtf1 text}", "{\"level\": \"info\"}\n{\"level\": \"warn\"}"] {
        assert_eq!(read(&tokenizer(""), text.as_bytes(), Coverage::Leading).unwrap(), text);
    }
}

#[test]
fn leading_tokens_are_those_of_the_whole_text_and_the_rest_stays_unread() {
    let tokenizer = tokenizer("");
    let mut reader = Reader::new(GENERAL.as_bytes().chain(std::io::repeat(b' '))).unwrap();
    let tokens = reader.excerpt(&tokenizer, Coverage::Leading, 9000).unwrap().tokens(&tokenizer, 9000).unwrap();
    assert!(tokens == tokenizer.encode(GENERAL).unwrap()[..9000]);
    assert!(reader.consumed().bytes < 2 << 20);
}

#[test]
fn a_long_text_is_sampled_from_end_to_end_in_any_layout() {
    let tokenizer = tokenizer("");
    let lines = Vec::from_iter(('a'..='h').flat_map(|part| vec![format!("#{part} \"𝄞\\ {}\n", "x ".repeat(40)); 5000]));
    let records = Vec::from_iter(lines.iter().map(|line| json!({"text": line}).to_string()));
    let one_line = json!({"text": lines.concat()}).to_string().replace('𝄞', "\\ud834\\udd1e");
    for file in [lines.concat(), records.join("\n"), format!("[{}]", records.join(",")), one_line] {
        let kept = read(&tokenizer, file.as_bytes(), Coverage::Spread).unwrap();
        assert!((800_000..1_100_000).contains(&kept.len()), "{}", kept.len());
        for part in 'a'..='h' {
            let count = kept.matches(&format!("#{part} \"𝄞\\")).count();
            assert!((1000..1700).contains(&count), "{part}: {count}");
        }
    }
}

fn select(text: &str, tokens: usize, coverage: Coverage) -> Selection {
    let tokenizer = tokenizer("");
    let [text, general] = [text, GENERAL].map(|text| tokenizer.encode(text).unwrap());
    Selection::of(&tokenizer, &text, &general, &Request { tokens, coverage, short_share: 0.0 }).unwrap()
}

fn random(choices: &[&str], count: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count).map(|_| *rng.choice(choices).unwrap()).collect()
}

#[test]
fn held_back_windows_share_no_passage_with_the_rest() {
    let among_others: String = GENERAL.lines().flat_map(|line| [line, "\n", &PROSE[..150], "\n"]).collect();
    let sentences: Vec<_> = PROSE.split_inclusive(". ").collect();
    let texts =
        ["river ".repeat(9000), PROSE[..900].repeat(40), GENERAL.repeat(2), among_others, random(&sentences, 900)];
    for text in texts {
        for tokens in [512, 65_536] {
            let selection = select(&text, tokens, Coverage::Spread);
            let used: HashSet<_> = selection.windows.iter().flat_map(|window| window.windows(12)).collect();
            let held_back: Vec<_> = selection.held_back.iter().flat_map(|window| window.windows(12)).collect();
            assert!(!held_back.is_empty() && !held_back.iter().any(|passage| used.contains(passage)), "{text:.40}");
        }
    }
}

#[test]
fn a_poor_text_is_made_up_and_an_ordinary_one_is_not() {
    let letters: Vec<_> = "abcdefghijklmnopqrstuvwxyz   ".split_inclusive(|_| true).collect();
    for (text, weakness) in [
        ("river ".repeat(9000), Weakness::Short),
        (PROSE[..900].repeat(40), Weakness::Short),
        (random(&["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", " "], 9000), Weakness::Monotonous),
        (random(&letters, 9000), Weakness::Narrow),
        (GENERAL.to_uppercase(), Weakness::Narrow),
    ] {
        let selection = select(&text, 4096, Coverage::Spread);
        assert_eq!(selection.weakness, Some(weakness), "{text:.40}");
        assert!(selection.general_tokens >= 2048 && selection.windows.concat().len() == 4096);
    }
    let whole = tokenizer("").encode(PROSE).unwrap();
    let leading = select(PROSE, 1024, Coverage::Leading);
    assert_eq!(
        leading,
        Selection { windows: vec![whole[..512].into(), whole[512..1024].into()], ..Default::default() }
    );
    assert_eq!(select(PROSE, 65_536, Coverage::Spread).general_tokens, 0);
}
