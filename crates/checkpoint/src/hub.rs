//! A model repository on the Hugging Face Hub, through the cache that Python's client uses too.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lockstep_error::{Error, ErrorKind, Result};
use lockstep_files::names_in;

pub struct Repository {
    pub id: String,
    /// Paths from the repository's root.
    pub files: BTreeSet<String>,
    access: Access,
}

enum Access {
    Online(Box<Online>),
    /// A snapshot in the cache.
    Offline(PathBuf),
}

struct Online {
    client: HFRepositorySync<RepoTypeModel>,
    commit: String,
    /// The first download goes by the revision's name, which makes the cache note its commit for use offline.
    revision: Cell<Option<String>>,
    progress: bool,
}

impl Repository {
    pub fn open(id: &str, revision: Option<&str>, progress: bool) -> Result<Self> {
        let revision = revision.unwrap_or("main");
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if ["1", "true", "yes", "on"].contains(&offline.as_str()) {
            return Self::cached(id, revision).ok_or_else(|| {
                Error::environment(format!("{id} is no file or folder, and is not in the Hub's cache"))
                    .with_hint("unset HF_HUB_OFFLINE to download it")
            });
        }
        Self::online(id, revision, progress).or_else(|error| match error.kind() {
            ErrorKind::Environment => Self::cached(id, revision).ok_or(error),
            ErrorKind::Input => Err(error),
        })
    }

    fn online(id: &str, revision: &str, progress: bool) -> Result<Self> {
        let explain = |cause| explain(id, revision, cause);
        let (owner, name) = hf_hub::split_id(id);
        let client = HFClient::builder().retry_max_attempts(2).build_sync().map_err(explain)?.model(owner, name);
        let info = client.info().revision(revision).send().map_err(explain)?;
        let files = info.siblings.into_iter().flatten().map(|file| file.rfilename).collect();
        let commit = info.sha.unwrap_or_else(|| revision.into());
        let online = Online { client, commit, revision: Cell::new(Some(revision.into())), progress };
        Ok(Self { id: id.into(), files, access: Access::Online(Box::new(online)) })
    }

    fn cached(id: &str, revision: &str) -> Option<Self> {
        let home = hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")));
        let commit = fs::read_to_string(home.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        let snapshot = home.join("snapshots").join(commit.trim());
        let mut files = BTreeSet::new();
        for name in names_in(&snapshot) {
            files.extend(names_in(&snapshot.join(&name)).iter().map(|inner| format!("{name}/{inner}")));
            files.insert(name);
        }
        snapshot.is_dir().then(|| Self { id: id.into(), files, access: Access::Offline(snapshot) })
    }

    pub fn is_offline(&self) -> bool {
        matches!(self.access, Access::Offline(_))
    }

    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        let online = match &self.access {
            Access::Online(online) => online,
            Access::Offline(snapshot) => return Ok(snapshot.join(file)),
        };
        let revision = online.revision.take().unwrap_or_else(|| online.commit.clone());
        let download = online.client.download_file().filename(file).revision(&revision);
        download.progress(Bar::new(file, online.progress)).send().map_err(|cause| explain(&self.id, &revision, cause))
    }
}

fn explain(id: &str, revision: &str, cause: HFError) -> Error {
    match cause {
        HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
            Error::input(format!("{id} is no file or folder, and was not found on the Hub at revision {revision}"))
                .with_hint("check the spelling; a private model needs HF_TOKEN")
        }
        HFError::EntryNotFound { path, .. } => Error::input(format!("{path} was not found in {id} on the Hub")),
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            Error::input(format!("the Hub refused access to {id}: it is gated or private, or does not exist"))
                .with_hint("check the spelling, accept the model's terms on its page, and set HF_TOKEN")
        }
        HFError::Io(cause) => Error::environment(format!("cannot write {id} to the Hub's cache: {cause}"))
            .with_hint("set HF_HOME to a writable folder with room"),
        cause => Error::environment(format!("cannot reach the Hub for {id}: {cause}"))
            .with_hint("check the network and HF_ENDPOINT, or pass a folder that holds the model"),
    }
}

struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str, shown: bool) -> Self {
        let bar = if shown { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        Self(bar.with_style(style).with_message(file.to_owned()).with_finish(ProgressFinish::AndClear))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
