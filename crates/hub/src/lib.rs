//! A model repository on the Hugging Face Hub, through the cache that Python's client uses too.
//!
//! A revision is resolved to a commit once, and every file then comes from that commit. A file enters the cache only
//! after its status, size and hash have been checked.

mod cache;
mod client;
mod download;
mod etag;
mod failure;
mod local;
mod names;
mod network;
mod retry;
mod settings;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};

use cache::Cache;
use client::{Client, FileMetadata, Listing};
use failure::Failure;
pub use local::{is_id, typo_hint};
use retry::Retries;
use settings::{HubSettings, Variables};

/// A cached file up to this size is hashed whenever it is used, which takes less time than a question to the Hub.
const MAX_REHASHED_BYTES: u64 = 16 << 20;

pub struct Repository {
    pub id: String,
    /// Paths from the repository's root.
    pub files: BTreeSet<String>,
    revision: String,
    commit: String,
    cache: Cache,
    /// None when the user has asked to stay offline.
    client: Option<Client>,
    /// Whether the commit and the list of files come from the cache, not from the Hub.
    is_offline: bool,
    shows_progress: bool,
}

impl Repository {
    /// With `progress`, downloads and a fall-back to the cache are shown.
    pub fn open(id: &str, revision: Option<&str>, progress: bool) -> Result<Self> {
        Self::find(id, revision.unwrap_or("main"), progress).map_err(|error| match typo_hint(id) {
            Some(hint) => error.with_hint(hint),
            None => error,
        })
    }

    fn find(id: &str, revision: &str, progress: bool) -> Result<Self> {
        if !names::is_relative_path(id) || !names::is_relative_path(revision) {
            return Err(Error::input(format!("{id:?} at revision {revision:?} cannot be a model on the Hub")));
        }
        let variables = Variables::of_process();
        let settings = HubSettings::read(&variables)?;
        let cache = Cache::new(&settings, id);
        let cached = cache.listing(revision);
        let client = if settings.is_offline { None } else { Some(Client::new(&variables, id)?) };

        let answer = client.as_ref().map(|client| ask_for_listing(client, revision, cached.as_ref()));
        let is_offline = !matches!(answer, Some(Ok(_)));
        let listing = match (answer, cached) {
            (Some(Ok(listing)), _) => listing,
            (Some(Err(failure)), Some(cached)) if !failure.is_missing_revision() => {
                tracing::debug!("{id} comes from the cache: {failure}");
                lockstep_progress::note(
                    progress,
                    &format!("note: using the cached copy of {id}, since the Hub did not give it: {failure}"),
                );
                cached
            }
            (Some(Err(failure)), _) => return Err(failure.about_repository(id, revision)),
            (None, Some(cached)) => cached,
            (None, None) => {
                return Err(Error::environment(format!("{id} is no file or folder, and is not in the Hub's cache"))
                    .with_hint(GO_ONLINE));
            }
        };
        Ok(Self {
            id: id.into(),
            files: listing.files,
            revision: revision.into(),
            commit: listing.commit,
            cache,
            client,
            is_offline,
            shows_progress: progress && settings.allows_progress_bars,
        })
    }

    /// Whether `files` may lack some only because the Hub could not be asked.
    pub fn is_offline(&self) -> bool {
        self.is_offline
    }

    /// The file's path in the cache, after a download if it is missing there or damaged.
    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        if !names::is_relative_path(file) {
            return Err(Error::input(format!("{file:?} cannot be a file in {}", self.id)));
        }
        let path = self.cache.snapshot(&self.commit).join(file);
        let state = self.state_of(file, &path);
        match (state, &self.client) {
            (State::Sound, _) => {}
            (_, Some(client)) => {
                self.download(client, file, &path).map_err(|failure| failure.about_file(&self.id, file))?;
            }
            (State::Missing, None) => {
                return Err(
                    Error::environment(format!("{file} of {} is not in the cache", self.id)).with_hint(GO_ONLINE)
                );
            }
            (State::Damaged, None) => {
                return Err(Error::environment(format!("{} does not have the Hub's hash for it", path.display()))
                    .with_hint(format!("{GO_ONLINE}, or pass its folder to use it as it is")));
            }
        }
        // Only now does the revision move on, so a commit that cannot be had never displaces one that is cached.
        if !self.is_offline
            && let Err(cause) = self.cache.remember(&self.revision, &self.commit, &self.files)
        {
            tracing::debug!("the cache cannot note the commit of {}, and may be read-only: {cause}", self.id);
        }
        Ok(path)
    }

    /// Other clients share the cache, and some of them have stored an error page or a cut body as the file.
    fn state_of(&self, file: &str, path: &Path) -> State {
        let Ok(on_disk) = path.metadata() else { return State::Missing };
        let is_sound = match cache::etag_of(path) {
            Some(etag) if etag.is_hash() && on_disk.len() <= MAX_REHASHED_BYTES => etag.matches(path).unwrap_or(false),
            _ => match self.client.as_ref().filter(|_| !self.is_offline) {
                // A file that the Hub will not describe, such as a gated one without a token, is taken as it is.
                Some(client) => client.metadata(&self.commit, file).map_or(true, |metadata| fits(path, &metadata)),
                None => true,
            },
        };
        if is_sound { State::Sound } else { State::Damaged }
    }

    fn download(&self, client: &Client, file: &str, path: &Path) -> Result<(), Failure> {
        let metadata = Retries::default().run(|| client.metadata(&self.commit, file))?;
        let blob = self.cache.lock_blob(&metadata.etag)?;
        // Another process may have fetched it while this one waited for the lock.
        if fits(path, &metadata) {
            return Ok(());
        }
        let is_new = !fits(blob.path(), &metadata);
        if is_new {
            let source = download::Download { client, commit: &self.commit, file, metadata: &metadata };
            source.save_as(blob.partial_path(), self.shows_progress)?;
            blob.complete()?;
        }
        Ok(blob.link_from(path, file, is_new)?)
    }
}

const GO_ONLINE: &str = "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it";

/// What the cache has of a file.
#[derive(Clone, Copy)]
enum State {
    Sound,
    Missing,
    Damaged,
}

/// Whether the cached file at `path` is the one described, as far as can be told quickly.
fn fits(path: &Path, metadata: &FileMetadata) -> bool {
    let Ok(on_disk) = path.metadata() else { return false };
    let has_size = metadata.size.is_none_or(|size| size == on_disk.len());
    let is_worth_hashing = on_disk.len() <= MAX_REHASHED_BYTES;
    has_size && (!is_worth_hashing || metadata.etag.matches(path).unwrap_or(false))
}

/// Gives up at the first failure where the `cached` copy will do instead.
fn ask_for_listing(client: &Client, revision: &str, cached: Option<&Listing>) -> Result<Listing, Failure> {
    let mut retries = Retries::default();
    let listing = loop {
        match client.listing(revision) {
            Ok(listing) => break listing,
            // A copy that may lack files is worth less than a wait for a Hub that is only busy.
            Err(failure) if cached.is_some_and(|cached| cached.is_complete || !failure.is_busy()) => {
                return Err(failure);
            }
            Err(failure) => retries.wait_after(failure)?,
        }
    };
    // Anyone may list a gated model, so only a file shows whether a newer commit than the cached one can be had.
    if cached.is_some_and(|cached| cached.commit != listing.commit)
        && let Some(file) = listing.files.iter().find(|file| file.ends_with("config.json"))
        && let Err(failure) = client.metadata(&listing.commit, file)
        && failure.is_refusal()
    {
        return Err(failure);
    }
    Ok(listing)
}
