//! The Hub, as a mock on this machine.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::support::{Outcome, Sandbox, contents, expect, testdata};

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// Serves the tiny BERT as `tiny`, at `main` and `v2`, and to the token `secret` as `org/gated`.
struct Hub {
    endpoint: String,
    downloads: Arc<Mutex<Vec<String>>>,
    sandbox: Sandbox,
}

impl Hub {
    fn start() -> Self {
        let (listener, downloads) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            downloads: Arc::clone(&downloads),
            sandbox: Sandbox::new(),
        };
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(&stream, &downloads)));
        hub
    }

    fn run(&self, code: i32, line: &str, variables: &[(&str, &str)]) -> Outcome {
        let mut command = self.sandbox.command(line);
        for name in ["HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"] {
            command.env_remove(name);
        }
        command
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HOME", self.sandbox.path("home"))
            .env("NO_PROXY", "127.0.0.1");
        expect(code, command.envs(variables.iter().copied()))
    }
}

fn answer(mut stream: &TcpStream, downloads: &Mutex<Vec<String>>) {
    let request: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some((method, path)) = request.first().and_then(|line| line.split(' ').next().zip(line.split(' ').nth(1)))
    else {
        return;
    };
    let mut files = contents(Path::new(&testdata("models/bert")));
    files.insert("pytorch_model.bin".into(), b"not needed".into());
    let file = path.split_once("/resolve/").and_then(|(_, rest)| rest.split_once('/')).map(|(_, file)| file);
    let (status, body) = match file {
        _ if !path.contains("tiny") && !path.contains("gated") || path.contains("/v3") => (404, Vec::new()),
        Some(_) if path.contains("gated") && !request.iter().any(|line| line.ends_with("Bearer secret")) => {
            (401, Vec::new())
        }
        Some(file) => (200, files[file].clone()),
        None => {
            let siblings: Vec<_> = files.keys().map(|name| json!({"rfilename": name})).collect();
            (200, json!({"id": "tiny", "sha": COMMIT, "siblings": siblings}).to_string().into())
        }
    };
    downloads.lock().unwrap().extend(file.filter(|_| method == "GET").map(String::from));
    let head = format!(
        "HTTP/1.1 {status} X\r\nContent-Length: {0}\r\nETag: \"e{0}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { &body }].concat()).ok();
}

/// An endpoint of ours that hangs up on everyone.
fn dead_endpoint() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    endpoint
}

#[test]
fn only_what_is_needed_is_downloaded_and_the_cache_then_does_without_a_network() {
    let hub = Hub::start();
    hub.run(0, "tokenize tiny --text a", &[]);
    assert_eq!(*hub.downloads.lock().unwrap(), ["config.json", "vocab.txt"]);
    assert!(hub.run(3, "convert tiny out --no-verify", &[("HF_HUB_OFFLINE", "1")]).stderr.contains("not in the cache"));
    hub.run(0, "convert tiny out --no-verify --revision v2", &[]);
    assert_eq!(hub.downloads.lock().unwrap()[2..], ["model.safetensors"]);
    hub.run(0, "convert tiny out --no-verify", &[("HF_HUB_OFFLINE", "1")]);
    hub.run(0, "convert tiny out --no-verify --revision v2", &[("HF_ENDPOINT", &dead_endpoint())]);
}

#[test]
fn not_found_gated_and_unreachable_each_have_their_own_message() {
    let hub = Hub::start();
    assert!(hub.run(2, "inspect org/absent", &[]).stderr.contains("not found"));
    assert!(hub.run(2, "inspect tiny --revision v3", &[]).stderr.contains("revision v3"));
    assert!(hub.run(2, "inspect org/gated", &[]).stderr.contains("gated or private"));
    hub.run(0, "inspect org/gated", &[("HF_TOKEN", "secret")]);
    assert!(hub.run(3, "inspect tiny", &[("HF_ENDPOINT", &dead_endpoint())]).stderr.contains("cannot reach"));
}
