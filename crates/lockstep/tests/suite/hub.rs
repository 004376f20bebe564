//! Fetching from the Hub, and its cache.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use crate::mock_hub::{Hub, Reply, Request, WEIGHTS, file_reply, sha256};
use crate::support::{contents, expect};

const CONVERT: &str = "convert org/tiny out --no-verify";
const INSPECT: &str = "inspect org/tiny";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[test]
fn only_what_is_needed_is_downloaded_and_the_cache_then_does_without_a_network() {
    let hub = Hub::start();
    hub.run(0, "tokenize org/tiny --text a", &[]);
    assert_eq!(hub.take_downloads(), ["config.json", "vocab.txt"]);
    assert!(hub.run(3, CONVERT, OFFLINE).stderr.contains("not in the cache"));
    hub.run(0, &format!("{CONVERT} --revision refs/pr/2"), &[]);
    assert_eq!(hub.take_downloads(), [WEIGHTS]);
    hub.run(0, CONVERT, OFFLINE);
    hub.run(0, &format!("{CONVERT} --revision {}", "a".repeat(40)), OFFLINE);
    assert!(hub.take_requests().is_empty());

    hub.set_fault(|_, reply| *reply = Reply { stalls: true, ..Reply::default() });
    let outcome = hub.run(0, &format!("{CONVERT} --revision refs/pr/2"), &[("HF_HUB_ETAG_TIMEOUT", "0.2")]);
    assert!(outcome.stderr.contains("using the cached copy"), "{}", outcome.stderr);
}

#[test]
fn offline_a_file_that_was_never_downloaded_does_not_pass_for_one_that_the_model_lacks() {
    let hub = Hub::start();
    hub.served.lock().unwrap().files.insert("tokenizer_config.json".into(), br#"{"do_lower_case": false}"#.into());
    hub.run(0, CONVERT, &[]);
    fs::remove_file(hub.in_snapshot("tokenizer_config.json")).unwrap();
    assert!(hub.run(3, CONVERT, OFFLINE).stderr.contains("tokenizer_config.json"));
}

#[test]
fn not_found_gated_and_unreachable_each_have_their_own_message() {
    let hub = Hub::start();
    assert!(hub.run(2, "inspect org/absent", &[]).stderr.contains("not found"));
    assert!(hub.run(2, "inspect org/tiny --revision v3", &[]).stderr.contains("revision v3"));
    hub.set_fault(gate);
    assert!(hub.run(2, INSPECT, &[]).stderr.contains("gated or private"));
    hub.set_fault(|_, reply| *reply = Reply::new(200, "<html>Log in to use this network</html>"));
    assert!(hub.run(3, INSPECT, &[]).stderr.contains("cannot reach"));
}

/// Anyone may list the files, and only the token `secret` gets them.
fn gate(request: &Request, reply: &mut Reply) {
    if request.file().is_some() && request.headers.get("authorization").is_none_or(|value| value != "Bearer secret") {
        *reply = Reply::new(401, "");
    }
}

#[test]
fn a_gated_model_that_is_cached_needs_no_token_even_after_a_new_commit() {
    let hub = Hub::start();
    hub.set_fault(gate);
    hub.run(0, CONVERT, &[("HF_TOKEN", "secret\n")]);
    hub.run(0, CONVERT, &[]);
    hub.publish_new_weights();
    assert!(hub.run(0, CONVERT, &[]).stderr.contains("using the cached copy"));
    assert_eq!(fs::read_to_string(hub.in_cache("refs/main")).unwrap(), "a".repeat(40));
}

#[test]
fn a_new_commit_moves_the_ref_and_brings_only_what_changed() {
    let hub = Hub::start();
    hub.run(0, CONVERT, &[]);
    let old = hub.sandbox.read("out/model.onnx");
    hub.publish_new_weights();
    hub.take_requests();
    hub.run(0, CONVERT, &[]);
    assert_eq!(hub.take_downloads(), [WEIGHTS]);
    let new = hub.sandbox.read("out/model.onnx");
    hub.run(0, CONVERT, OFFLINE);
    assert!(new != old && hub.sandbox.read("out/model.onnx") == new);
}

#[test]
#[cfg(unix)]
fn a_snapshot_links_to_blobs_unless_links_are_turned_off() {
    let hub = Hub::start();
    hub.run(0, INSPECT, &[]);
    let target = Path::new("../../blobs").join(sha256(&hub.file(WEIGHTS)));
    assert_eq!(fs::read_link(hub.in_snapshot(WEIGHTS)).unwrap(), target);

    hub.publish_new_weights();
    hub.run(0, INSPECT, &[("HF_HUB_DISABLE_SYMLINKS", "1")]);
    for file in ["config.json", WEIGHTS] {
        hub.assert_cached(file);
        assert!(!hub.in_snapshot(file).is_symlink());
    }
    assert!(hub.blob_of("config.json").is_file(), "the first snapshot still links to it");
}

#[test]
fn nothing_but_the_file_itself_is_cached() {
    type Spoil = fn(&mut Reply);
    let faults: [(i32, &str, Spoil); 5] = [
        (3, "status 503", |reply| *reply = Reply::new(503, "busy").with("Retry-After", 0)),
        (3, "status 429", |reply| *reply = Reply::new(429, "slow down").with("RateLimit", "\"api\";r=0;t=0")),
        (2, "status 403", |reply| *reply = Reply::new(403, "expired")),
        (3, "does not have the hash", |reply| *reply.body.last_mut().unwrap() ^= 1),
        (3, "more than its", |reply| {
            reply.headers.remove("Content-Length");
            reply.body.push(0);
        }),
    ];
    for (code, message, spoil) in faults {
        let hub = Hub::start();
        hub.set_fault(move |request, reply| {
            if request.downloads(WEIGHTS) {
                spoil(reply);
            }
        });
        assert!(hub.run(code, INSPECT, &[]).stderr.contains(message), "{message}");
        assert!(!hub.blob_of(WEIGHTS).exists() && !hub.in_snapshot(WEIGHTS).exists(), "{message}");
        hub.recover();
        hub.run(0, INSPECT, &[]);
        hub.assert_cached(WEIGHTS);
    }
}

#[test]
fn a_download_goes_on_from_where_it_dropped_stalled_or_was_answered_with_a_page() {
    let hub = Hub::start();
    let mut tries = 0;
    hub.set_fault(move |request, reply| {
        if !request.downloads(WEIGHTS) {
            return;
        }
        tries += 1;
        match tries {
            1 => reply.stalls = true,
            2 => drop(reply.headers.remove("Content-Length")),
            3 => *reply = Reply::new(200, "<html>Try again</html>"),
            _ => return,
        }
        reply.body.truncate(1000);
    });
    hub.run(0, INSPECT, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
    assert_eq!(hub.take_offsets_of(WEIGHTS), [0, 1000, 2000, 2000]);
    hub.assert_cached(WEIGHTS);
}

#[test]
fn an_earlier_runs_partial_file_is_resumed_if_it_is_right_and_the_server_can() {
    for (is_right, takes_ranges, offsets) in [(true, true, &[500][..]), (false, true, &[500, 0]), (true, false, &[500])]
    {
        let hub = Hub::start();
        let whole = hub.file(WEIGHTS);
        fs::create_dir_all(hub.in_cache("blobs")).unwrap();
        let partial = hub.blob_of(WEIGHTS).with_extension("incomplete");
        fs::write(&partial, if is_right { &whole[..500] } else { &[7; 500] }).unwrap();
        hub.set_fault(move |request, reply| {
            if request.downloads(WEIGHTS) && !takes_ranges {
                *reply = file_reply(&whole, 0);
            }
        });
        hub.run(0, INSPECT, &[]);
        assert_eq!(hub.take_offsets_of(WEIGHTS), offsets);
        hub.assert_cached(WEIGHTS);
        assert!(!partial.exists());
    }
}

#[test]
#[cfg(unix)]
fn what_another_client_cached_wrongly_is_fetched_again_and_kept_aside() {
    let hub = Hub::start();
    // Too large to be hashed on each use, even when cut, so that only its size gives it away.
    let large = hub.file("config.json").into_iter().chain(vec![b' '; 18 << 20]).collect::<Vec<_>>();
    hub.served.lock().unwrap().files.insert("config.json".into(), large.clone());
    hub.run(0, INSPECT, &[]);
    fs::write(hub.blob_of("config.json"), &large[..17 << 20]).unwrap();
    fs::write(hub.blob_of(WEIGHTS), "an error page").unwrap();

    assert!(hub.run(3, INSPECT, OFFLINE).stderr.contains("hash"));
    hub.run(0, INSPECT, &[]);
    hub.assert_cached("config.json");
    hub.assert_cached(WEIGHTS);
    assert!(contents(&hub.in_cache("blobs")).values().any(|content| content == b"an error page"));
}

#[test]
fn the_token_follows_a_redirect_only_within_the_hub() {
    let (hub, storage) = (Hub::start(), Hub::start());
    let storage_endpoint = storage.endpoint.clone();
    hub.set_fault(move |request, reply| {
        if !request.path.starts_with("/renamed") {
            *reply = Reply::new(307, "").with("Location", format!("/renamed{}", request.path));
        } else if request.file() == Some(WEIGHTS) {
            *reply = Reply::new(302, "moved")
                .with("Location", format!("{storage_endpoint}{}", request.path))
                .with("X-Linked-Etag", &reply.headers["ETag"])
                .with("X-Linked-Size", reply.body.len());
        }
    });
    storage.set_fault(|_, reply| drop(reply.headers.insert("ETag", "0".repeat(64))));
    hub.run(0, INSPECT, &[("HF_TOKEN", "secret")]);
    hub.assert_cached(WEIGHTS);
    assert!(hub.take_requests().iter().all(|request| request.headers["authorization"] == "Bearer secret"));
    let [request] = &storage.take_requests()[..] else { panic!("the storage is asked once, for the content") };
    assert!(request.downloads(WEIGHTS) && !request.headers.contains_key("authorization"));
}

#[test]
fn no_name_from_the_server_leads_out_of_the_cache() {
    let (bad_commit, bad_etag) = (Hub::start(), Hub::start());
    bad_commit.served.lock().unwrap().commit = "../../../../escaped".into();
    bad_etag.set_fault(|_, reply| drop(reply.headers.insert("ETag", "../../../../escaped".into())));
    for (hub, message) in [(bad_commit, "names the commit"), (bad_etag, "ETag")] {
        assert!(hub.run(3, INSPECT, &[]).stderr.contains(message));
        assert!(!hub.sandbox.path("escaped").exists());
    }
    Hub::start().run(2, "inspect org/tiny --revision ../../../../escaped", &[]);
}

#[test]
fn a_download_waits_for_whoever_holds_the_lock_and_then_uses_their_blob() {
    let hub = Hub::start();
    let lock_path = format!("home/hub/.locks/models--org--tiny/{}.lock", sha256(&hub.file(WEIGHTS)));
    hub.sandbox.write(&lock_path, "");
    let lock = File::open(hub.sandbox.path(&lock_path)).unwrap();
    lock.lock().unwrap();

    let mut waiting = hub.command(INSPECT, &[]).stdout(Stdio::null()).spawn().unwrap();
    while !hub.take_requests().iter().any(|request| request.file() == Some(WEIGHTS)) {
        assert!(waiting.try_wait().unwrap().is_none());
        thread::sleep(Duration::from_millis(10));
    }
    thread::sleep(Duration::from_millis(300));
    assert!(waiting.try_wait().unwrap().is_none());
    fs::write(hub.blob_of(WEIGHTS), hub.file(WEIGHTS)).unwrap();
    lock.unlock().unwrap();
    assert!(waiting.wait().unwrap().success());
    assert!(hub.take_offsets_of(WEIGHTS).is_empty());
}

#[test]
fn requests_go_through_the_proxy_unless_the_host_is_exempt() {
    let (hub, proxy) = (Hub::start(), Hub::start());
    proxy.set_fault(|_, reply| *reply = Reply::new(407, ""));
    hub.run(0, INSPECT, &[("HTTP_PROXY", &proxy.endpoint), ("NO_PROXY", "127.0.0.1")]);
    assert!(!hub.take_requests().is_empty() && proxy.take_requests().is_empty());
    hub.run(0, INSPECT, &[("HTTP_PROXY", &proxy.endpoint)]);
    assert!(hub.take_requests().is_empty() && !proxy.take_requests().is_empty());
}

#[test]
fn an_export_on_the_hub_is_fetched_only_as_far_as_it_is_needed() {
    let hub = Hub::start();
    for (folder, flags) in [("fp32", ""), ("int8", "--dtype int8")] {
        hub.sandbox.run(0, &format!("convert @models/bert {folder} --no-verify {flags}"));
    }
    let added = [
        ("onnx/model.onnx", "fp32/model.onnx"),
        ("onnx/small.onnx", "int8/model.onnx"),
        ("tokenizer.json", "fp32/tokenizer.json"),
    ];
    for (name, source) in added {
        hub.served.lock().unwrap().files.insert(name.into(), hub.sandbox.read(source));
    }
    let run = |code, line: &str| expect(code, &mut hub.command(line, &[]));
    let large_downloads = || {
        hub.take_downloads()
            .into_iter()
            .filter(|file| !file.ends_with(".json") && !file.ends_with(".txt"))
            .collect::<Vec<_>>()
    };

    assert!(run(0, "verify @models/bert org/tiny --file small.onnx").stdout.contains("under the int8 rule"));
    assert_eq!(large_downloads(), ["onnx/small.onnx"]);
    assert!(run(0, "verify @models/bert org/tiny").stdout.contains("also has onnx/small.onnx"));
    assert_eq!(large_downloads(), ["onnx/model.onnx"]);
    assert_eq!(run(0, "run org/tiny --text dog").stdout, run(0, "run fp32 --text dog").stdout);
    run(0, "compare org/tiny int8");
    hub.sandbox.write("ci/lockstep.toml", "[[check]]\nmodel = 'org/tiny'\nexport = 'org/tiny'");
    run(0, "check ci/lockstep.toml");
    assert!(
        run(2, "verify @models/bert org/tiny --file large.onnx").stderr.contains("onnx/model.onnx, onnx/small.onnx")
    );
    assert!(run(2, "run org/tiny@v3 --text dog").stderr.contains("revision v3"));
}

#[test]
fn a_mistyped_folder_is_not_sent_for_a_token() {
    let hub = Hub::start();
    hub.set_fault(|_, reply| *reply = Reply::new(401, ""));
    hub.sandbox.write("my-model/config.json", "{}");
    hub.sandbox.write("runs/intent/config.json", "{}");
    for (name, hint) in [
        ("my-modle", "did you mean my-model?"),
        ("runs/intnet", "did you mean runs/intent?"),
        ("runs/other", "the folder runs is there"),
        ("unheard-of", "spelling of the path"),
    ] {
        let stderr = expect(2, &mut hub.command(&format!("convert {name} out"), &[])).stderr;
        assert!(stderr.contains(hint) && !stderr.contains("HF_TOKEN"), "{stderr}");
    }
}
