//! Model cards, plots and the memory estimate.

use serde_json::json;

use crate::harness::{DENSE, Folder, GgufFile, MOE_HEAD, PROSE, Scratch, fixture, number};

const STOCK: &str = "--bits 4 --method stock";

/// The texts of an SVG, which must be well-formed.
fn texts(svg: &str) -> Vec<String> {
    let document = roxmltree::Document::parse(svg).unwrap();
    document
        .descendants()
        .filter(|node| node.has_tag_name("text"))
        .filter_map(|node| Some(node.text()?.trim().into()))
        .collect()
}

#[test]
fn a_card_carries_the_licence_and_keeps_what_the_user_wrote() {
    let (scratch, mut model) = (Scratch::new(), Folder::load(&fixture("qwen35moe/hf")));
    model
        .texts
        .insert("README.md".into(), "\u{feff}---\r\nlicense: other\r\nlicense_name: 'ours: v1'\r\n---\r\n".into());
    model.texts.insert("Notice.txt".into(), "(c) the makers\r\n".into());
    model.save(&scratch.path("m"));
    let build = scratch.build("out", &format!("m {STOCK} --no-mtp"));
    let card = &build.texts["README.md"];
    assert!(card.starts_with("---\n") && card.contains("\nlicense: \"other\"\nlicense_name: \"ours: v1\"\n"), "{card}");
    assert!(
        ["Notice.txt", "| expert\\_down | 4b/g64 | 4.50 |", "vision tower", "not been scored"]
            .iter()
            .all(|words| card.contains(words)),
        "{card}"
    );
    assert_eq!(build.texts["Notice.txt"], model.texts["Notice.txt"]);

    scratch.write(
        "out/README.md",
        card.replace("\n---\n", "\nlanguage: de\n---\nBefore.\n").replace('\n', "\r\n") + "After.\n",
    );
    let kl = number(
        &scratch.run(&format!("score m out --text {PROSE} --windows 2 --receipt r.json"))["candidates"][0]["kl"],
    );
    for _ in 0..2 {
        scratch.run("card out --receipt r.json");
        assert_eq!(scratch.read("out/README.md").matches(&format!("| all | 1024 | {kl:.4} (")).count(), 1);
        scratch.run("verify out");
    }
    assert!(texts(&scratch.read("out/kl.svg")).contains(&"prose.txt".into()));

    // New weights make the results, and then the notice, untrue.
    for change in [format!("graft out --from {MOE_HEAD}"), format!("convert {DENSE} -o out --force {STOCK}")] {
        scratch.run(&change);
        let card = scratch.read("out/README.md");
        assert!(
            ["language: de\n---\nBefore.\n", "After.\n", "not been scored"].iter().all(|words| card.contains(words)),
            "{card}"
        );
        scratch.run("verify out");
        scratch.refuses("card out --receipt r.json", &["r.json", "none of its candidates"]);
    }
    assert!(!scratch.read("out/README.md").contains("license") && !scratch.path("out/Notice.txt").exists());
}

#[test]
fn names_stay_text_in_the_card_and_the_plots() {
    let (scratch, mut file) = (Scratch::new(), GgufFile::load(&fixture(DENSE)));
    file.set("general.license", "mit\n---\n# <b>x</b>".into());
    file.save(&scratch.path("<i>[a](b)|.gguf"));
    scratch.write("<svg>&.txt", scratch.read(PROSE));
    scratch.run(&format!("convert <i>[a](b)|.gguf -o <o> {STOCK}"));
    scratch.run("score <i>[a](b)|.gguf <o> --text <svg>&.txt --windows 1 --receipt r.json --plot-kl kl.svg");
    scratch.run("card <o> --receipt r.json");
    let card = scratch.read("<o>/README.md");
    let (fields, body) = card.split_once("\n---\n").unwrap();
    assert!(fields.contains(r#"license: "mit\n---\n# <b>x</b>""#));
    assert!(["<i>", "<b>", "<svg>", "[a]", "\n---\n"].iter().all(|markup| !body.contains(markup)), "{body}");
    assert!(
        texts(&scratch.read("<o>/kl.svg")).contains(&"<svg>&.txt".into())
            && texts(&scratch.read("kl.svg")).contains(&"<o>".into())
    );
}

#[test]
fn a_plan_can_be_drawn() {
    let scratch = Scratch::new();
    scratch.run("plan @kolibri/hf --policy mixed23 --tokens 128 --plot-bits bits.svg --plot-kl kl.svg");
    let cells = texts(&scratch.read("bits.svg"));
    assert_eq!(["3.5", "2.2", "16"].map(|bits| cells.iter().filter(|cell| *cell == bits).count()), [5, 10, 7]);
    assert!(texts(&scratch.read("kl.svg")).contains(&"this plan".into()));
    let planned = scratch.run(&format!("plan @kolibri/hf {STOCK} --plot-kl other.svg -o plan.json"));
    crate::harness::assert_noted(&planned, "other.svg: it was not written");
    assert_eq!(scratch.names(""), ["bits.svg", "kl.svg", "plan.json"]);
}

#[test]
fn the_memory_estimate_follows_the_context() {
    let scratch = Scratch::new();
    scratch.hollow("kolibri-1");
    let plan = "plan kolibri-1 --policy mixed2 --method stock --sample-rows 1";
    let memory = scratch.run(&format!("{plan} --context 500000"))["memory"].clone();
    // Ten full layers and forty sliding ones, each with 16-bit keys and values for 4 heads of 128.
    assert_eq!(memory["cache_bytes"], (10 * 500_000 + 40 * 513) * 2 * 2 * 4 * 128u64);
    assert_eq!(memory["fits_mac_gib"], json!([48, 64, 96, 128, 192, 256, 512]));
    assert!(
        scratch.text(plan).contains("estimated memory: 25.5 GB at 8192 tokens of context, which fits a Mac with 36 GB")
    );
}
