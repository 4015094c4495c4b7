//! Cards that users and tools have edited, sources' cards, and text that must not steer what is shown.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{DENSE, Folder, GgufFile, PROSE, Scratch, fixture};

const STOCK: &str = "--bits 4 --method stock";
const CARD: &str = "out/README.md";
const OPENING_MARK: &str = "<!-- quantloom writes";
const CLOSING_MARK: &str = "<!-- end of quantloom -->";
/// A line break, a C1 escape, a right-to-left override and a line separator.
const HOSTILE: &str = "x\ngates: passed\n\u{9b}\u{202e}\u{2028}";

/// A model `m` with this card.
fn source(card: impl AsRef<[u8]>) -> Scratch {
    let scratch = Scratch::new();
    Folder::llama(&json!({})).save(&scratch.path("m"));
    scratch.write("m/README.md", card);
    scratch
}

/// Also a build `out` of it.
fn build() -> Scratch {
    let scratch = source("---\nlicense: other\nlicense_name: theirs\n---\n");
    convert(&scratch);
    scratch
}

fn convert(scratch: &Scratch) {
    scratch.run(&format!("convert m -o out --force {STOCK}"));
}

/// The front matter of the card, in which no key may repeat.
fn fields(scratch: &Scratch) -> Value {
    let card = scratch.read(CARD);
    let (yaml, _) = card.strip_prefix("---\n").unwrap().split_once("\n---\n").unwrap();
    serde_saphyr::from_str(yaml).unwrap()
}

/// Runs `card` on this text, and checks that a second run changes nothing.
#[track_caller]
fn rewritten(scratch: &Scratch, edited: &str) -> String {
    scratch.write(CARD, edited);
    scratch.run("card out");
    let card = scratch.read(CARD);
    scratch.run("card out");
    assert_eq!(scratch.read(CARD), card);
    card
}

fn without_line(text: &str, start: &str) -> String {
    text.split_inclusive('\n').filter(|line| !line.starts_with(start)).collect()
}

#[test]
fn a_users_field_takes_the_place_of_ours() {
    let scratch = build();
    let sound = scratch.read(CARD);
    let mine = "# why\n\"license\": mit # really\ntags:\n- a\n\n- b\nnote: |\n  license: none\n";
    let expected = json!({
        "library_name": "mlx", "pipeline_tag": "text-generation", "license": "mit", "tags": ["a", "b"], "note": "license: none\n",
    });
    for edited in [
        sound.replacen("\n---\n", &format!("\n{mine}---\n"), 1),
        sound.replacen("---\n", &format!("---\n{mine}"), 1),
        sound.replacen("# end of", &format!("{mine}# end of"), 1),
        without_line(&sound, "# end of").replacen("\n---\n", &format!("\n{mine}---\n"), 1),
        format!("\u{feff}\n---  \n{mine}---\nText.\n").replace('\n', "\r\n"),
    ] {
        assert!(rewritten(&scratch, &edited).contains(mine), "{edited}");
        assert_eq!(fields(&scratch), expected, "{edited}");
    }
    rewritten(&scratch, &sound.replace("license: \"other\"", "license: mit"));
    assert_eq!(fields(&scratch)["license"], "mit");
    rewritten(&scratch, "---\n{license: mit}\n---\n");
    assert_eq!(fields(&scratch), json!({"license": "mit"}));
}

#[test]
fn our_fields_follow_the_build_after_a_tool_has_rewritten_them() {
    let scratch = build();
    let card = scratch.read(CARD);
    let (_, text) = card.split_once("\n---\n").unwrap();
    let dumped =
        "language:\n- de\nlibrary_name: mlx\nlicense: other\nlicense_name: theirs\ntags:\n- mlx\n- quantloom\n- mine";
    scratch.write(CARD, format!("---\n{dumped}\n---\n{text}"));
    scratch.write("m/README.md", "---\nlicense: mit\n---\n");
    convert(&scratch);
    let tags = ["mlx", "quantloom", "mine"];
    assert_eq!(
        fields(&scratch),
        json!({"library_name": "mlx", "pipeline_tag": "text-generation", "license": "mit", "language": ["de"], "tags": tags})
    );
}

#[test]
fn text_survives_deleted_and_copied_marks() {
    let scratch = build();
    let whole = scratch.read(CARD).replacen("\n---\n", "\n---\nBefore.\n", 1) + "After.\n";
    let without_closing = without_line(&whole, CLOSING_MARK);
    let quoting = format!("{whole}```\n{CLOSING_MARK}\n```\nLast.\n");
    for edited in [&without_closing, &without_line(&whole, OPENING_MARK), &without_line(&whole, "<!--"), &quoting] {
        let card = rewritten(&scratch, edited);
        for once in ["Before.\n", "After.\n", "## Allocation", OPENING_MARK] {
            assert_eq!(card.matches(once).count(), 1, "{once:?} in {card}");
        }
    }
    assert_eq!(scratch.read(CARD), quoting);
    assert!(rewritten(&scratch, "Mine, and\n---\nonly mine.").contains("\n---\nMine, and\n---\nonly mine.\n"));
}

#[test]
fn what_would_be_lost_is_refused_before_any_work() {
    let scratch = build();
    let sound = scratch.read(CARD);
    let unclear = without_line(&sound, CLOSING_MARK).replace("## Limits", "## My limits");
    let repeated = sound.replacen("\n---\n", "\nlanguage: de\nlanguage: en\n---\n", 1);
    for (name, edited, words) in [
        ("README.md", unclear, CLOSING_MARK),
        ("README.md", repeated, "language"),
        ("bits.svg", scratch.read("out/bits.svg").replace("layer", "Schicht"), "rename it"),
    ] {
        scratch.write(&format!("out/{name}"), edited);
        let before = scratch.files("out");
        scratch.refuses("card out", &[name, words]);
        scratch.refuses(&format!("convert m -o out --force {STOCK}"), &[name, words]);
        assert!(scratch.files("out") == before);
        fs::remove_file(scratch.path(&format!("out/{name}"))).unwrap();
        scratch.run("card out");
        scratch.run("verify out");
    }
    // This build has no KL to draw, so the name is free.
    scratch.write("out/kl.svg", "<svg/>");
    scratch.run("card out");
    assert_eq!(scratch.read("out/kl.svg"), "<svg/>");
}

#[test]
fn a_sources_licence_is_read_as_the_hub_reads_it() {
    let cards: [(&[u8], Value); 5] = [
        (b"\n---\nlicense: gpl\nlicense: mit\n---", json!("mit")),
        (b"---\nlicense:\n- mit\n- apache-2.0\n---\n", json!(["mit", "apache-2.0"])),
        (b"---\r\nscore: .nan\r\n1: &a mit\r\nlicense: *a\r\n---\r\nLatin-1: \xe4", json!("mit")),
        (b"---\n# nothing\n---\nlicense: mit", Value::Null),
        (b"---\nA rule above: [and no front matter", Value::Null),
    ];
    for (card, licence) in cards {
        let scratch = source(card);
        convert(&scratch);
        assert_eq!(fields(&scratch)["license"], licence);
    }
}

#[test]
fn a_source_card_that_cannot_be_read_is_refused() {
    let aliases: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    for (yaml, words) in [
        (format!("license: mit\nx: {}", "[".repeat(100_000)), "limit"),
        (format!("license: {}x", "- ".repeat(100_000)), "front matter"),
        (format!("a0: &a0 x\n{aliases}license: *a39"), "front matter"),
        ("license: 'mit".into(), "line 2"),
        ("license: {a: b}".into(), "its license is not a text"),
    ] {
        source(format!("---\n{yaml}\n---\n")).refuses(&format!("convert m -o out {STOCK}"), &["m/README.md", words]);
    }
}

#[track_caller]
fn assert_harmless(bytes: &[u8]) {
    let text = str::from_utf8(bytes).unwrap();
    assert!(text.contains("u202e"), "the hostile text is not in {text}");
    assert!(!text.contains(['\u{9b}', '\u{202e}', '\u{2028}']), "{text:?}");
    assert!(text.lines().all(|line| !line.trim_start().starts_with("gates: passed")), "{text}");
}

#[test]
fn a_case_id_cannot_forge_a_verdict() {
    let scratch = Scratch::new();
    scratch.run(&format!("convert {DENSE} -o out {STOCK}"));
    let mut suite: Value = serde_json::from_str(include_str!("../score/suite.json")).unwrap();
    let cases = suite["cases"].as_array_mut().unwrap();
    cases.truncate(1);
    cases[0]["id"] = HOSTILE.into();
    cases[0]["language"] = HOSTILE.into();
    scratch.write("suite.json", suite.to_string());
    let line = format!("score {DENSE} out --suite suite.json --max-kl 1e-9 --max-case-kl 1e-9 --receipt r.json");
    let text = scratch.exits(1, &line).stdout;
    assert_harmless(&text);
    assert!(text.ends_with(b"\ngates: FAILED\n"));
    let json = scratch.exits(1, &format!("{line} --json")).stdout;
    assert_harmless(&json);
    assert_eq!(serde_json::from_slice::<Value>(&json).unwrap()["candidates"][0]["cases"][0]["id"], HOSTILE);
    scratch.run("card out --receipt r.json");
    assert_harmless(scratch.read(CARD).as_bytes());
}

#[test]
fn hostile_names_reach_no_terminal_card_or_plot() {
    let scratch = Scratch::new();
    let mut file = GgufFile::load(&fixture(DENSE));
    file.set("general.license", HOSTILE.into());
    file.save(&scratch.path("m.gguf"));
    scratch.run(&format!("convert m.gguf -o out {STOCK}"));
    assert_harmless(scratch.read(CARD).as_bytes());
    assert_eq!(fields(&scratch)["license"], HOSTILE);

    let with_name = |line: &str| scratch.command(line).arg(HOSTILE).output().unwrap();
    assert_harmless(&with_name("inspect").stderr);
    assert_harmless(&with_name("inspect --json").stdout);
    assert_harmless(&with_name("inspect out").stderr);
    assert_harmless(&with_name(&format!("plan m.gguf {STOCK} --plot-kl")).stderr);
    assert_harmless(&with_name(&format!("convert m.gguf {STOCK} -o")).stdout);
    assert_harmless(&with_name(&format!("score --text {PROSE} --windows 1 --plot-kl kl.svg m.gguf")).stdout);
    assert_harmless(scratch.read("kl.svg").as_bytes());
    scratch.write(&format!("out/{HOSTILE}"), "");
    assert_harmless(&scratch.exits(1, "verify out").stdout);
}

#[test]
fn a_card_says_whose_costs_chose_the_formats() {
    let scratch = build();
    assert!(!scratch.read(CARD).contains("table of costs"));
    scratch.run("plan m --bpw 4 --method stock --save-costs costs.json");
    scratch.run("convert m -o out --force --bpw 4 --method stock --costs costs.json");
    assert!(scratch.read(CARD).contains("its maker's own table of costs"));
}
