//! What the tests share.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lockstep_checkpoint::{Checkpoint, Weights};
use lockstep_graph::Graph;
use lockstep_interface::{Facts, Stage};
use lockstep_reference::{Launch, Libtorch};
use lockstep_runtimes::Runtime;
use lockstep_session::Level;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().to_owned()
}

pub fn testdata(path: &str) -> String {
    root().join("testdata").join(path).display().to_string()
}

pub fn folders_in(folder: &str) -> Vec<PathBuf> {
    let mut all: Vec<_> = fs::read_dir(testdata(folder)).unwrap().map(|entry| entry.unwrap().path()).collect();
    all.sort();
    all
}

pub fn open(path: &Path, base: Option<String>) -> Checkpoint {
    let source = lockstep_checkpoint::Source { model: path.display().to_string(), base, ..Default::default() };
    source.open().unwrap()
}

/// Tiny models run fastest on one thread, with the tests side by side.
pub fn check_options() -> lockstep::CheckOptions {
    lockstep_reference::reuse_processes();
    lockstep::CheckOptions {
        runtime: lockstep::RuntimeOptions { threads: Some(1), ..Default::default() },
        ..Default::default()
    }
}

pub fn libtorch(graphs: &BTreeMap<Stage, Graph>, weights: &Weights) -> Libtorch {
    lockstep_reference::reuse_processes();
    let launch = Launch::new(lockstep_reference::find_worker().unwrap(), Runtime::Libtorch.find().unwrap(), Some(1));
    Libtorch::new(launch, graphs.clone(), Facts::default(), weights.clone())
}

pub fn onnx_runtime() -> lockstep_session::Runtime {
    lockstep_session::Runtime::load(&Runtime::OnnxRuntime.find().unwrap().path, String::new(), Level::All, Some(1))
        .unwrap()
}

/// A folder to run the command in. In a command line, `@` stands for the test data's folder.
pub struct Sandbox(TempDir);

pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With a copy of a folder of the test data as `model`.
    pub fn with_model(source: &str) -> Self {
        let sandbox = Self::new();
        for (name, bytes) in contents(Path::new(&testdata(source))).into_iter().filter(|(name, _)| !name.ends_with('/'))
        {
            sandbox.write(&format!("model/{name}"), bytes);
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = self.json(name);
        edit(&mut json);
        self.write(name, json.to_string());
    }

    /// Rewrites `model/model.safetensors` in f32. `edit` gets each one's name, shape and values.
    pub fn edit_weights(&self, edit: impl Fn(&str, &mut Vec<usize>, &mut Vec<f32>)) {
        let weights = Weights::open(&self.path("model/model.safetensors")).unwrap();
        let edited = weights.iter().map(|(name, tensor)| {
            let (mut shape, mut values) = (tensor.shape.clone(), tensor.to_vec().unwrap());
            edit(name, &mut shape, &mut values);
            (name, shape, values)
        });
        let edited: Vec<_> = edited.collect();
        let views = edited.iter().map(|(name, shape, values)| {
            (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
        });
        self.write("model/model.safetensors", safetensors::serialize(views, None).unwrap());
    }

    /// Changes each weight of `model` that `is_trained` picks by its name, as further training would.
    pub fn retrain(&self, factor: f32, is_trained: impl Fn(&str) -> bool) {
        self.edit_weights(|name, _, values| {
            if is_trained(name) {
                values.iter_mut().for_each(|value| *value *= factor);
            }
        });
    }

    /// Gives `model` matrices as large as a real model's, by a size in its config that no other equals.
    pub fn grow(&self, key: &str, size: usize) {
        let old = self.json("model/config.json")[key].as_u64().unwrap() as usize;
        self.edit_json("model/config.json", |config| config[key] = size.into());
        self.edit_weights(|_, shape, values| {
            if let Some(length) = shape.iter_mut().find(|length| **length == old) {
                *length = size;
                let mut random = ChaCha8Rng::seed_from_u64(values[0].to_bits().into());
                *values = (0..values.len() / old * size).map(|_| random.random_range(-0.2..0.2)).collect();
            }
        });
    }

    /// Words are split at spaces, and `~` stands for a space inside one.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lockstep"));
        let word = |word: &str| word.strip_prefix('@').map_or(word.replace('~', " "), testdata);
        command.args(line.split_whitespace().map(word)).current_dir(self.0.path());
        command.env("TMPDIR", self.0.path()).env("HF_HUB_OFFLINE", "1").env("LOCKSTEP_OFFLINE", "1");
        command
    }

    #[track_caller]
    pub fn run(&self, code: i32, line: &str) -> Outcome {
        expect(code, &mut self.command(line))
    }

    /// What the command prints with `--json`.
    #[track_caller]
    pub fn report(&self, code: i32, line: &str) -> Value {
        serde_json::from_str(&self.run(code, &format!("{line} --json")).stdout).unwrap()
    }

    pub fn write_lines(&self, name: &str, records: &[Value]) {
        self.write(name, records.iter().map(|record| format!("{record}\n")).collect::<String>());
    }

    /// The command must be refused as bad input, in words that have all of `named`.
    #[track_caller]
    pub fn refuses(&self, line: &str, named: &[&str]) {
        let stderr = self.run(2, line).stderr;
        assert!(named.iter().all(|word| stderr.contains(word)), "{line}: {named:?} in {stderr}");
    }
}

#[track_caller]
pub fn expect(code: i32, command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{stdout}{stderr}");
    Outcome { stdout, stderr }
}

/// One of the files in `testdata/samples/`.
pub fn golden(name: &str) -> Value {
    serde_json::from_slice(&fs::read(testdata(&format!("samples/{name}.json"))).unwrap()).unwrap()
}

/// Short texts, all different, in the tiny vocabularies' words.
pub fn sentences(count: usize) -> Vec<String> {
    let words = ["the", "dog", "ferry", "left", "film", "old", "bridge", "rain", "crew", "enjoyed", "about"];
    let sentence = |number: usize| {
        let mut random = ChaCha8Rng::seed_from_u64(number as u64);
        let picked: Vec<_> = (0..3 + number % 7).map(|_| words[random.random_range(0..words.len())]).collect();
        format!("{} {number}", picked.join(" "))
    };
    (0..count).map(sentence).collect()
}

/// Every file below a folder, by its path from there.
pub fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            all.insert(format!("{name}/"), Vec::new());
            all.extend(contents(&entry.path()).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)));
        } else {
            all.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    all
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
