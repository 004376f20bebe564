//! The Hub, as a mock on this machine.

use std::collections::BTreeMap;
use std::fs::{self};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{Outcome, Sandbox, contents, expect, testdata};

pub const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn read(stream: &TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let mut words = first.split(' ').map(String::from);
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        Some(Self { method: words.next()?, path: words.next()?, headers: lines.filter_map(header).collect() })
    }

    pub fn file(&self) -> Option<&str> {
        Some(self.path.split_once("/resolve/")?.1.split_once('/')?.1)
    }

    pub fn downloads(&self, file: &str) -> bool {
        self.method == "GET" && self.file() == Some(file)
    }

    pub fn offset(&self) -> usize {
        self.headers.get("range").map_or(0, |range| range["bytes=".len()..].trim_end_matches('-').parse().unwrap())
    }
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// Keeps the connection open after the body, until the client hangs up.
    pub stalls: bool,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, ..Self::default() }.with("Content-Length", body.len()).with_body(body)
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn with_body(self, body: Vec<u8>) -> Self {
        Self { body, ..self }
    }

    pub fn send(self, request: &Request, mut stream: &TcpStream) -> std::io::Result<()> {
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        // A status of zero stands for no answer at all.
        if self.status != 0 {
            stream.write_all(format!("HTTP/1.1 {} X\r\n{headers}Connection: close\r\n\r\n", self.status).as_bytes())?;
        }
        if request.method != "HEAD" {
            stream.write_all(&self.body)?;
        }
        if self.stalls {
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }
}

/// Changes the reply that a sound Hub would give.
pub type Fault = Box<dyn FnMut(&Request, &mut Reply) + Send>;

pub struct Served {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    pub fault: Fault,
}

impl Served {
    pub fn answer(&mut self, request: &Request) -> Reply {
        let mut reply = match request.file() {
            _ if !request.path.contains("org/tiny") => Reply::new(404, ""),
            _ if request.path.ends_with("/v3") => Reply::new(404, "").with("X-Error-Code", "RevisionNotFound"),
            Some(file) => file_reply(&self.files[file], request.offset()),
            None => {
                let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
                Reply::new(200, json!({"sha": self.commit, "siblings": siblings}).to_string())
            }
        };
        (self.fault)(request, &mut reply);
        self.requests.push(request.clone());
        reply
    }
}

pub fn file_reply(content: &[u8], offset: usize) -> Reply {
    let reply = Reply::new(200, &content[offset..]).with("ETag", format!("\"{}\"", sha256(content)));
    let range = format!("bytes {offset}-{}/{}", content.len() - 1, content.len());
    if offset == 0 { reply } else { Reply { status: 206, ..reply }.with("Content-Range", range) }
}

pub fn sha256(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Serves the tiny BERT as `org/tiny`, at every revision but `v3`.
pub struct Hub {
    pub endpoint: String,
    pub served: Arc<Mutex<Served>>,
    pub sandbox: Sandbox,
}

impl Hub {
    pub fn start() -> Self {
        let mut files = contents(Path::new(&testdata("models/bert")));
        files.insert("pytorch_model.bin".into(), b"not needed".into());
        let served = Served { commit: "a".repeat(40), files, requests: Vec::new(), fault: Box::new(|_, _| {}) };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, served: Arc::new(Mutex::new(served)), sandbox: Sandbox::new() };
        let served = Arc::clone(&hub.served);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(request) = Request::read(&stream) else { continue };
                let reply = served.lock().unwrap().answer(&request);
                // The client may hang up on a reply that it does not like.
                reply.send(&request, &stream).ok();
            }
        });
        hub
    }

    pub fn set_fault(&self, fault: impl FnMut(&Request, &mut Reply) + Send + 'static) {
        self.served.lock().unwrap().fault = Box::new(fault);
    }

    pub fn recover(&self) {
        self.set_fault(|_, _| {});
    }

    pub fn file(&self, name: &str) -> Vec<u8> {
        self.served.lock().unwrap().files[name].clone()
    }

    /// Makes a second commit, in which the last weight differs.
    pub fn publish_new_weights(&self) {
        let mut served = self.served.lock().unwrap();
        served.commit = "b".repeat(40);
        *served.files.get_mut(WEIGHTS).unwrap().iter_mut().nth_back(1).unwrap() ^= 1;
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.served.lock().unwrap().requests)
    }

    pub fn take_downloads(&self) -> Vec<String> {
        let requests = self.take_requests();
        requests.iter().filter(|request| request.method == "GET").filter_map(Request::file).map(String::from).collect()
    }

    pub fn take_offsets_of(&self, file: &str) -> Vec<usize> {
        self.take_requests().iter().filter(|request| request.downloads(file)).map(Request::offset).collect()
    }

    pub fn in_cache(&self, path: &str) -> PathBuf {
        self.sandbox.path("home/hub/models--org--tiny").join(path)
    }

    pub fn in_snapshot(&self, file: &str) -> PathBuf {
        self.in_cache("snapshots").join(&self.served.lock().unwrap().commit).join(file)
    }

    pub fn blob_of(&self, file: &str) -> PathBuf {
        self.in_cache("blobs").join(sha256(&self.file(file)))
    }

    #[track_caller]
    pub fn assert_cached(&self, file: &str) {
        assert!(fs::read(self.in_snapshot(file)).unwrap() == self.file(file), "{file} differs in the cache");
    }

    pub fn command(&self, line: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = self.sandbox.command(line);
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("HF_") || upper.starts_with("HUGGING") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.sandbox.path("home"));
        command.envs(variables.iter().copied());
        command
    }

    #[track_caller]
    pub fn run(&self, code: i32, line: &str, variables: &[(&str, &str)]) -> Outcome {
        expect(code, &mut self.command(line, variables))
    }
}
