//! A scratch folder that runs the real command, and models that a test can take apart.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ndarray::{Array2, Axis};
use quantloom::affine;
use quantloom::arch::{Model, Role};
use quantloom::checkpoint::{Layout, Spec};
use quantloom::forward::{Batch, Runner, Tape};
use quantloom::gguf::{self, Gguf, Kind};
use quantloom::metrics::{Comparison, Summary};
use quantloom::{Head, Runtime, Source};
use safetensors::Dtype;
use safetensors::tensor::{SafeTensors, TensorView};
use serde_json::{Value, json};

/// In a command, a word that starts with `@` is a path in `fixtures/`.
pub const MOE: &str = "@qwen35moe/gguf/tiny-qwen35moe-Q8_0-00001-of-00003.gguf";
pub const MOE_HEAD: &str = "@qwen35moe/gguf/mtp-tiny-qwen35moe-Q8_0.gguf";
pub const DENSE: &str = "@qwen35/gguf/tiny-qwen35-Q8_0.gguf";
pub const IMATRIX: &str = "@qwen35moe/imatrix.gguf";
pub const PROSE: &str = "@prose.txt";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name.trim_start_matches('@'))
}

pub struct Scratch(tempfile::TempDir, pub Option<String>);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), None)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        if name.starts_with('@') { fixture(name) } else { self.0.path().join(name) }
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn names(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<_> =
            fs::read_dir(self.path(folder)).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Every file of a folder.
    pub fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        self.names(folder)
            .into_iter()
            .map(|name| (name.clone(), fs::read(self.path(folder).join(name)).unwrap()))
            .collect()
    }

    /// A model of the geometry in `fixtures/geometry`, whose weights are one hole in a file.
    pub fn hollow(&self, geometry: &str) {
        self.hollow_of(geometry, self.read(&format!("@geometry/{geometry}.json")));
    }

    /// The same for any config.
    pub fn hollow_of(&self, geometry: &str, config: String) {
        let model = Model::from_config(&serde_json::from_str(&config).unwrap()).unwrap();
        let specs: Vec<_> = model.tensors().iter().map(|t| Spec::new(&t.name, Dtype::BF16, &t.shape)).collect();
        let (bytes, header) =
            (specs.iter().map(Spec::bytes).sum::<u64>(), Layout::lone_header(specs, ("format", "pt")));
        fs::create_dir(self.path(geometry)).unwrap();
        self.write(&format!("{geometry}/config.json"), config);
        self.write(&format!("{geometry}/model.safetensors"), &header);
        let file = fs::File::options().write(true).open(self.path(geometry).join("model.safetensors")).unwrap();
        file.set_len(header.len() as u64 + bytes).unwrap();
    }

    /// `~` in a word stands for a space.
    pub fn command(&self, line: &str) -> Command {
        let words = line
            .split_whitespace()
            .map(|word| if word.starts_with('@') { fixture(word) } else { word.replace('~', " ").into() });
        // Under an emulator, the command must be started through it too.
        let emulator = std::env::var("QUANTLOOM_TEST_RUNNER").unwrap_or_default();
        let mut program = emulator.split_whitespace().chain([env!("CARGO_BIN_EXE_quantloom")]);
        let mut command = Command::new(program.next().unwrap());
        command.args(program);
        // No test may reach the hub or read the developer's token. Those that need a hub point this at their own.
        command.args(words).current_dir(self.0.path()).env_clear().env("HF_HOME", self.path("hf-home"));
        command.env("HF_ENDPOINT", self.1.as_deref().unwrap_or("none:")).env("HF_TOKEN", "secret");
        command
    }

    /// Runs the command under a limit of the shell's.
    pub fn under_ulimit(&self, limit: &str, line: &str) -> Output {
        let ours = self.command(line);
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("trap '' XFSZ; ulimit {limit}; exec \"$0\" \"$@\"")]);
        shell.arg(ours.get_program()).args(ours.get_args()).current_dir(self.path("")).output().unwrap()
    }

    #[track_caller]
    pub fn exits(&self, code: i32, line: &str) -> Output {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert_eq!(output.status.code(), Some(code), "quantloom {line}\n{stdout:.2000}\n{stderr}");
        output
    }

    /// The JSON of a command that must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> Value {
        serde_json::from_slice(&self.exits(0, &format!("{line} --json")).stdout).unwrap()
    }

    #[track_caller]
    pub fn text(&self, line: &str) -> String {
        String::from_utf8(self.exits(0, line).stdout).unwrap()
    }

    /// Converts into `name` and loads the result.
    #[track_caller]
    pub fn build(&self, name: &str, arguments: &str) -> Folder {
        self.run(&format!("convert {arguments} -o {name}"));
        Folder::load(&self.path(name))
    }

    /// The command must exit 1, say all of `words`, and leave nothing new behind.
    #[track_caller]
    pub fn refuses(&self, line: &str, words: &[&str]) {
        let before = self.names("");
        let message = String::from_utf8(self.exits(1, line).stderr).unwrap();
        assert!(words.iter().all(|word| message.contains(word)), "quantloom {line}\nshould say {words:?}: {message}");
        assert_eq!(self.names(""), before);
    }
}

#[track_caller]
pub fn assert_noted(result: &Value, words: &str) {
    assert!(result["notes"].to_string().contains(words), "no {words:?} in {}", result["notes"]);
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[derive(Clone, PartialEq)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Stored {
    pub fn f32(shape: &[usize], values: &[f32]) -> Self {
        Self { dtype: Dtype::F32, shape: shape.to_vec(), bytes: bytemuck::cast_slice(values).to_vec() }
    }

    pub fn values(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::F32 => self.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            Dtype::BF16 => self.bytes.chunks(2).map(|b| f32::from_le_bytes([0, 0, b[0], b[1]])).collect(),
            other => panic!("{other} is not read here"),
        }
    }
}

/// A safetensors folder, read and written by the `safetensors` crate.
#[derive(Clone, Default)]
pub struct Folder {
    pub tensors: BTreeMap<String, Stored>,
    pub json: BTreeMap<String, Value>,
    pub texts: BTreeMap<String, String>,
}

impl Folder {
    pub fn load(path: &Path) -> Self {
        let mut folder = Self::default();
        for path in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
            let (name, bytes) = (path.file_name().unwrap().to_str().unwrap(), fs::read(&path).unwrap());
            if name.ends_with(".safetensors") {
                let stored = |view: TensorView| Stored {
                    dtype: view.dtype(),
                    shape: view.shape().to_vec(),
                    bytes: view.data().to_vec(),
                };
                folder.tensors.extend(
                    SafeTensors::deserialize(&bytes)
                        .unwrap()
                        .tensors()
                        .into_iter()
                        .map(|(name, view)| (name, stored(view))),
                );
            } else if let Some(stem) = name.strip_suffix(".json") {
                folder.json.insert(stem.to_owned(), serde_json::from_slice(&bytes).unwrap());
            } else {
                folder.texts.insert(name.to_owned(), String::from_utf8_lossy(&bytes).into());
            }
        }
        folder
    }

    /// Random bf16-exact weights for `config`, under MLX's names, with the MoE oracle's tokenizer.
    pub fn random(config: Value) -> Self {
        let (mut folder, mut rng) = (Self::load(&fixture("qwen35moe/hf")), fastrand::Rng::with_seed(9));
        let mut value = |role| {
            affine::Dtype::Bf16.round(if role == Role::Small { 0.5 + rng.f32() } else { (rng.f32() - 0.5) * 0.3 })
        };
        let model = Model::from_config(&config).unwrap();
        let tensors = model.tensors().iter().map(|t| {
            (t.name.clone(), Stored::f32(&t.shape, &(0..t.values()).map(|_| value(t.role)).collect::<Vec<_>>()))
        });
        folder.tensors = tensors.collect();
        folder.json.insert("config".into(), config);
        folder
    }

    /// A two-layer llama with 4 query and 2 KV heads, and these changes to its config.
    pub fn llama(changes: &Value) -> Self {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 640,
            "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 500000.0,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Self::random(config)
    }

    pub fn config(&self) -> &Value {
        &self.json["config"]
    }

    pub fn edit(&mut self, file: &str) -> &mut Value {
        self.json.get_mut(file).unwrap()
    }

    /// Sets one value of a tensor.
    pub fn poke(&mut self, name: &str, value: f32) {
        let mut values = self.tensors[name].values();
        values[3] = value;
        self.tensors.insert(name.into(), Stored::f32(&self.tensors[name].shape, &values));
    }

    pub fn save(&self, path: &Path) {
        fs::create_dir_all(path).unwrap();
        let views =
            self.tensors.iter().map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
        safetensors::serialize_to_file(views, None, &path.join("model.safetensors")).unwrap();
        let json = self
            .json
            .iter()
            .filter(|(name, _)| !name.ends_with("index") && *name != "quantloom")
            .map(|(name, value)| (format!("{name}.json"), value.to_string()));
        json.chain(self.texts.clone()).for_each(|(name, text)| fs::write(path.join(name), text).unwrap());
    }

    /// `A_log` passes through a logarithm on the way from a GGUF, so it need only be close.
    #[track_caller]
    pub fn assert_same_tensors(&self, other: &Self) {
        assert_eq!(Vec::from_iter(self.tensors.keys()), Vec::from_iter(other.tensors.keys()));
        for ((name, ours), theirs) in self.tensors.iter().zip(other.tensors.values()) {
            let close = || {
                name.ends_with("A_log") && ours.values().iter().zip(theirs.values()).all(|(a, b)| (a - b).abs() < 1e-6)
            };
            assert!(ours == theirs || close(), "{name} differs");
        }
    }
}

/// A GGUF with every tensor decoded. It is saved in F32.
#[derive(Clone, Default)]
pub struct GgufFile {
    pub metadata: gguf::Metadata,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl GgufFile {
    pub fn load(path: &Path) -> Self {
        let file = Gguf::open(path).unwrap();
        let decode = |tensor: &gguf::Tensor| {
            let mut values = vec![0.0; tensor.values()];
            file.read_rows(&tensor.name, 0..tensor.values() / tensor.columns(), &mut values).unwrap();
            (tensor.name.clone(), (tensor.shape.clone(), values))
        };
        let metadata = file.metadata().clone().into_iter().filter(|(key, _)| !key.starts_with("split.")).collect();
        Self { metadata, tensors: file.tensors().iter().map(decode).collect() }
    }

    pub fn set(&mut self, key: &str, value: gguf::Value) {
        self.metadata.insert(key.into(), value);
    }

    pub fn save(&self, path: &Path) {
        let table: Vec<_> =
            self.tensors.iter().map(|(name, (shape, _))| (name.clone(), shape.clone(), Kind::F32)).collect();
        let mut writer = gguf::Writer::new(fs::File::create(path).unwrap(), &self.metadata, &table).unwrap();
        self.tensors.values().for_each(|(_, values)| writer.write_f32(values).unwrap());
        writer.finish().unwrap();
    }
}

/// What transformers computed for one oracle.
pub struct Expected(Folder);

impl Expected {
    pub fn of(oracle: &str) -> Self {
        let mut folder = Folder::load(&fixture(oracle));
        folder.texts.clear();
        Self(folder)
    }

    pub fn tokens(&self, name: &str) -> Vec<u32> {
        self.0.tensors[name].bytes.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect()
    }

    pub fn logits(&self, name: &str) -> Array2<f32> {
        let stored = &self.0.tensors[name];
        Array2::from_shape_vec((stored.shape[0] * stored.shape[1], stored.shape[2]), stored.values()).unwrap()
    }

    /// The logits of the model at `path`: the trunk's, and the MTP head's if it has one.
    pub fn run(&self, path: &Path) -> Vec<Array2<f32>> {
        let source = Source::open(path, &Head::Keep, &Runtime::default()).unwrap();
        let windows: Vec<Vec<u32>> = self.tokens("tokens").chunks(96).map(<[u32]>::to_vec).collect();
        let (runner, batches, tape) = (Runner::new(&source), Batch::pack(&windows, 4096), Tape::in_memory());
        runner.run(&batches, &tape, 0, &|| {}).unwrap();
        let mut states = vec![tape.get((0, 0)).unwrap()];
        if runner.model().mtp.is_some() {
            states
                .extend(runner.drafts(&batches[0], &states[0], &[self.tokens("mtp_tokens")], &mut Vec::new()).unwrap());
        }
        states.iter().map(|states| runner.logits(states.view()).unwrap()).collect()
    }

    /// The mean KL of each of [`run`](Self::run)'s results.
    pub fn kl(&self, path: &Path) -> Vec<f64> {
        let kl = |(found, name): (Array2<f32>, &str)| {
            let mut comparison = Comparison::new(&vec![None; found.len_of(Axis(0))]);
            comparison.add_band(self.logits(name).view(), found.view()).unwrap();
            Summary::of(&[&comparison.finish().unwrap()]).unwrap().kl
        };
        self.run(path).into_iter().zip(["logits", "mtp_logits"]).map(kl).collect()
    }
}
