//! Hub ids and `verify --remote`, against a local server that answers as the hub's API is documented to.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use quantloom::checkpoint::sha256;
use serde_json::{Value, json};

use crate::harness::{DENSE, Scratch, assert_noted};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const STOCK: &str = "--bits 4 --method stock";

/// The repository `org/name`.
#[derive(Default)]
struct Served {
    files: BTreeMap<String, Vec<u8>>,
    /// Each request's line and headers, in lower case.
    requests: Vec<String>,
    /// What to do to the bytes of large files on their way out.
    damage: Option<fn(&mut Vec<u8>)>,
    down: bool,
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl Served {
    fn answer(&self, endpoint: &str, path: &str, from: Option<usize>) -> Option<(u16, String, Vec<u8>)> {
        if let Some(revision) = path.strip_prefix("/api/models/org/name/revision/") {
            return ["main", "refs%2Fpr%2F1", COMMIT]
                .contains(&revision)
                .then(|| (200, String::new(), json!({"sha": COMMIT}).to_string().into()));
        }
        let tree = format!("/api/models/org/name/tree/{COMMIT}?recursive=true");
        if let Some(cursor) = path.strip_prefix(&tree) {
            let first = cursor.trim_start_matches("&cursor=").parse().unwrap_or(0);
            let entries = self.files.iter().skip(first).take(4).map(|(name, bytes)| {
                let lfs =
                    is_large(name).then(|| json!({"oid": sha256(bytes), "size": bytes.len(), "pointerSize": 130}));
                json!({"type": "file", "path": name, "size": bytes.len(), "oid": sha256(bytes)[..40], "lfs": lfs})
            });
            let link = (first + 4 < self.files.len())
                .then(|| format!("Link: <{endpoint}{tree}&cursor={}>; rel=\"next\"\r\n", first + 4));
            return Some((200, link.unwrap_or_default(), Value::from_iter(entries).to_string().into()));
        }
        if let Some(name) = path.strip_prefix(&format!("/org/name/resolve/{COMMIT}/")) {
            return Some((307, format!("Location: /files/{name}\r\n"), Vec::new()));
        }
        let bytes = self.files.get(path.strip_prefix("/files/")?)?;
        Some((if from.is_some() { 206 } else { 200 }, String::new(), bytes[from.unwrap_or(0)..].to_vec()))
    }
}

struct Mock(Arc<Mutex<Served>>);

impl Mock {
    fn start(scratch: &mut Scratch, files: BTreeMap<String, Vec<u8>>) -> Self {
        let (listener, served) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Served { files, ..Served::default() })));
        let (endpoint, shared) = (format!("http://{}", listener.local_addr().unwrap()), served.clone());
        scratch.1 = Some(endpoint.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines: Vec<_> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let (request, mut served) = (lines.join("\n").to_lowercase(), shared.lock().unwrap());
                let from =
                    request.split_once("range: bytes=").and_then(|(_, range)| range.split('-').next()?.parse().ok());
                let path = lines[0].split(' ').nth(1).unwrap();
                let answer = served.answer(&endpoint, path, from).filter(|_| !served.down);
                let (status, headers, mut body) =
                    answer.unwrap_or((if served.down { 503 } else { 404 }, String::new(), Vec::new()));
                let head = format!(
                    "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n{headers}\r\n",
                    body.len()
                );
                served.damage.filter(|_| is_large(path) && !body.is_empty()).inspect(|damage| damage(&mut body));
                served.requests.push(request);
                _ = stream.write_all(&[head.into_bytes(), body].concat());
            }
        });
        Self(served)
    }

    fn served(&self) -> MutexGuard<'_, Served> {
        self.0.lock().unwrap()
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.served().requests)
    }
}

#[test]
fn a_hub_id_is_downloaded_once_into_the_standard_cache() {
    let mut scratch = Scratch::new();
    let mut files = scratch.files("@qwen35/hf");
    files.extend(
        [("README.md", "---\nlicense: mit\n---\n"), ("onnx/model.onnx", "unwanted")]
            .map(|(name, text)| (name.into(), text.into())),
    );
    let (hub, line) = (Mock::start(&mut scratch, files), format!("convert org/name -o out --force {STOCK}"));
    hub.served().damage = Some(|bytes| bytes[9] ^= 1);
    assert!(String::from_utf8(scratch.exits(1, &line).stderr).unwrap().contains("SHA-256"));
    hub.served().damage = Some(|bytes| bytes.truncate(1000));
    scratch.refuses(&line, &["run again"]);
    hub.served().damage = None;
    let build = scratch.build("out", &format!("org/name {STOCK}"));
    let requests = hub.take_requests();
    assert!(requests.iter().all(|request| request.contains("bearer secret") && !request.contains("onnx")));
    assert!(
        requests.iter().any(|request| request.contains("/files/model.safetensors-") && request.contains("bytes=1000-"))
    );

    let (source, cache) = (&build.json["quantloom"]["source"], "hf-home/hub/models--org--name");
    assert!(source["repository"] == "org/name" && source["revision"] == COMMIT);
    assert!(build.texts["README.md"].contains("license: \"mit\"\nbase_model: \"org/name\""));
    assert_eq!(scratch.read(&format!("{cache}/refs/main")), COMMIT);
    assert!(
        scratch
            .path(&format!("{cache}/snapshots/{COMMIT}/config.json"))
            .read_link()
            .unwrap()
            .starts_with("../../blobs")
    );
    build.assert_same_tensors(&scratch.build("local", &format!("@qwen35/hf {STOCK}")));

    scratch.run(&line.replace("org/name", "org/name@refs/pr/1"));
    assert!(hub.take_requests().iter().all(|request| request.contains("/api/")));
    scratch.refuses(&line.replace("org/name", "org/other"), &["org/other", "404"]);
    hub.served().down = true;
    assert_noted(&scratch.run(&line), "cached copy");
    hub.take_requests();
    for mistyped in ["local/nothing", "models/tiny.gguf"] {
        scratch.refuses(&line.replace("org/name", mistyped), &[mistyped, "No such file"]);
    }
    assert!(scratch.command(&line).env("HF_HUB_OFFLINE", "True").output().unwrap().status.success());
    assert!(hub.take_requests().is_empty());
}

#[test]
fn one_of_several_ggufs_must_be_named_and_no_name_leaves_the_cache() {
    let mut scratch = Scratch::new();
    let files =
        scratch.files("@qwen35moe/gguf").into_iter().map(|(name, bytes)| (format!("q/{name}"), bytes)).collect();
    let hub = Mock::start(&mut scratch, files);
    scratch.refuses("plan org/name --bits 4", &["q/tiny-qwen35moe-Q4_K_M.gguf", "q/tiny-qwen35moe-Q8_0.gguf"]);
    let build = scratch.build("out", &format!("org/name:q/tiny-qwen35moe-Q8_0.gguf {STOCK}"));
    assert_eq!(build.json["quantloom"]["source"]["files"].as_array().unwrap().len(), 3);
    let mut offline = scratch.command("plan org/name:q/tiny-qwen35moe-Q8_0.gguf --bits 4");
    assert!(offline.env("HF_HUB_OFFLINE", "1").output().unwrap().status.success());
    hub.served().files.insert("../../x.gguf".into(), Vec::new());
    scratch.refuses("plan org/name --bits 4", &["malformed"]);
}

#[test]
fn a_published_build_is_compared_without_a_token_or_its_weights() {
    let mut scratch = Scratch::new();
    scratch.run(&format!("convert {DENSE} -o out {STOCK}"));
    let mut files = scratch.files("out");
    files.insert(".gitattributes".into(), Vec::new());
    let hub = Mock::start(&mut scratch, files);
    let lines = ["verify --remote org/name@main", "verify out --remote org/name"];
    lines.iter().for_each(|line| assert_eq!(scratch.run(line)["passed"], true));
    assert!(
        hub.take_requests()
            .iter()
            .all(|request| !request.contains("authorization") && !request.contains(".safetensors "))
    );

    let mut served = hub.served();
    ["model.safetensors", "config.json"].iter().for_each(|name| served.files.get_mut(*name).unwrap()[9] ^= 1);
    served.files.get_mut("tokenizer.json").unwrap().pop();
    served.files.remove("bits.svg");
    served.files.insert("old/model.safetensors".into(), Vec::new());
    drop(served);
    for line in lines {
        let found: Value = serde_json::from_slice(&scratch.exits(1, &format!("{line} --json")).stdout).unwrap();
        let named: Vec<_> = found["problems"]
            .as_array()
            .unwrap()
            .iter()
            .map(|p| p.as_str().unwrap().split(':').next().unwrap())
            .collect();
        assert_eq!(named, ["bits.svg", "tokenizer.json", "config.json", "model.safetensors", "old/model.safetensors"]);
    }
    hub.served().files.remove("quantloom.json");
    scratch.refuses(lines[0], &["org/name@main", "quantloom.json"]);
    scratch.exits(2, "verify --remote name");
}

#[test]
fn shards_are_downloaded_under_the_names_that_their_index_gives() {
    let mut scratch = Scratch::new();
    let mut files = scratch.files("@qwen3/hf");
    let weights = files.remove("model.safetensors").unwrap();
    let names = safetensors::SafeTensors::deserialize(&weights).unwrap();
    let map: Value = names.names().into_iter().map(|name| (name, "part-1.safetensors")).collect();
    files.insert("model.safetensors.index.json".into(), json!({"weight_map": map}).to_string().into());
    files.insert("part-1.safetensors".into(), weights);
    let _hub = Mock::start(&mut scratch, files);
    scratch
        .build("out", &format!("org/name {STOCK}"))
        .assert_same_tensors(&scratch.build("local", &format!("@qwen3/hf {STOCK}")));
}
