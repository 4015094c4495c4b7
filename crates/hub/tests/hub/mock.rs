//! A hub on the loopback interface that serves `org/name`, and misbehaves on request.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use quantloom_checkpoint::sha256;
use quantloom_hub::git_hash;
use serde_json::{Value, json};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE_ENTRIES: usize = 4;

pub struct Request {
    pub path: String,
    /// Its line and headers, in lower case.
    pub head: String,
}

impl Request {
    /// The first and the last byte asked for.
    pub fn range(&self) -> Option<(usize, usize)> {
        let (_, rest) = self.head.split_once("range: bytes=")?;
        let (first, last) = rest.lines().next()?.split_once('-')?;
        Some((first.parse().ok()?, last.parse().ok()?))
    }
}

#[derive(Default)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<String>,
    pub body: Vec<u8>,
    /// How much of the body is sent, if not all. Without any, the head is not sent either.
    pub cut_at: Option<usize>,
    /// Whether the connection stays open after that, until the client gives up.
    pub stalls: bool,
}

impl Answer {
    pub fn empty(status: u16, headers: &[&str]) -> Self {
        Self { status, headers: headers.iter().map(|&header| header.into()).collect(), ..Self::default() }
    }

    fn json(value: &Value) -> Self {
        Self { status: 200, body: value.to_string().into(), ..Self::default() }
    }

    fn send(&self, mut stream: TcpStream) {
        let headers: String = self.headers.iter().map(|header| format!("{header}\r\n")).collect();
        let length = self.body.len();
        let head =
            format!("HTTP/1.1 {} X\r\nContent-Length: {length}\r\nConnection: close\r\n{headers}\r\n", self.status);
        if self.cut_at != Some(0) {
            _ = stream.write_all(&[head.as_bytes(), &self.body[..self.cut_at.unwrap_or(length).min(length)]].concat());
        }
        if self.stalls {
            _ = stream.read(&mut [0]);
        }
    }
}

type Fault = Box<dyn FnMut(&Request, &mut Answer) + Send>;

#[derive(Default)]
pub struct Served {
    pub files: BTreeMap<String, Vec<u8>>,
    requests: Vec<Request>,
    fault: Option<Fault>,
}

fn entry(name: &str, bytes: &[u8]) -> Value {
    let is_large = name.ends_with(".safetensors") || name.ends_with(".gguf");
    let lfs = is_large.then(|| json!({"oid": sha256(bytes), "size": bytes.len(), "pointerSize": 130}));
    let oid = git_hash(if is_large { b"a pointer" } else { bytes });
    json!({"type": "file", "path": name, "size": bytes.len(), "oid": oid, "lfs": lfs})
}

impl Served {
    fn answer(&self, request: &Request) -> Answer {
        // A request that comes as if to a proxy has a whole URL.
        let path = request.path.trim_start_matches("http://hub.invalid");
        let tree = format!("/api/models/org/name/tree/{COMMIT}?recursive=true");
        if let Some(revision) = path.strip_prefix("/api/models/org/name/revision/") {
            match revision {
                "main" | "refs%2Fpr%2F1" | COMMIT => Answer::json(&json!({"sha": COMMIT})),
                _ => Answer::empty(404, &["X-Error-Code: RevisionNotFound"]),
            }
        } else if let Some(cursor) = path.strip_prefix(&tree) {
            self.page(&tree, cursor.trim_start_matches("&cursor=").parse().unwrap_or(0))
        } else if let Some(name) = path.strip_prefix(&format!("/org/name/resolve/{COMMIT}/")) {
            Answer::empty(307, &[&format!("Location: /files/{name}")])
        } else if let Some(bytes) = path.strip_prefix("/files/").and_then(|name| self.files.get(name)) {
            let (first, last) = request.range().expect("every read is of a bounded range");
            let range = format!("Content-Range: bytes {first}-{last}/{}", bytes.len());
            Answer { body: bytes[first..=last].to_vec(), ..Answer::empty(206, &[&range]) }
        } else {
            Answer::empty(404, &["X-Error-Code: RepoNotFound"])
        }
    }

    fn page(&self, tree: &str, first: usize) -> Answer {
        let files = self.files.iter().skip(first).take(PAGE_ENTRIES);
        let mut answer = Answer::json(&files.map(|(name, bytes)| entry(name, bytes)).collect());
        if first + PAGE_ENTRIES < self.files.len() {
            answer.headers.push(format!("Link: <{tree}&cursor={}>; rel=\"next\"", first + PAGE_ENTRIES));
        }
        answer
    }
}

pub struct Mock {
    pub endpoint: String,
    served: Arc<Mutex<Served>>,
}

impl Mock {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = Arc::new(Mutex::new(Served { files, ..Served::default() }));
        let shared = served.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(stream, &shared)));
        Self { endpoint, served }
    }

    pub fn served(&self) -> MutexGuard<'_, Served> {
        self.served.lock().unwrap()
    }

    /// Lets `fault` change each answer from now on.
    pub fn misbehave(&self, fault: impl FnMut(&Request, &mut Answer) + Send + 'static) {
        self.served().fault = Some(Box::new(fault));
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.served().requests)
    }
}

fn serve(mut stream: TcpStream, served: &Mutex<Served>) {
    let tunnel = accept_socks(&mut stream).unwrap_or_default();
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let request = Request { path: path.into(), head: tunnel + &lines.join("\n").to_lowercase() };
    let mut served = served.lock().unwrap();
    let mut answer = served.answer(&request);
    if let Some(fault) = &mut served.fault {
        fault(&request, &mut answer);
    }
    served.requests.push(request);
    drop(served);
    answer.send(stream);
}

/// Plays a SOCKS5 proxy in front of itself, if the client opens that way. Returns `socks to HOST`.
fn accept_socks(stream: &mut TcpStream) -> Option<String> {
    let mut buffer = [0; 512];
    stream.peek(&mut buffer).ok().filter(|_| buffer[0] == 5)?;
    // The greeting offers one way to sign in: not at all.
    stream.read_exact(&mut buffer[..3]).ok()?;
    stream.write_all(&[5, 0]).ok()?;
    let length = stream.read(&mut buffer).ok()?;
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).ok()?;
    Some(format!("socks to {}\n", String::from_utf8_lossy(&buffer[5..length - 2])))
}
