//! A model repository on the Hugging Face Hub, through the cache that Python's client uses too.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs, io};

use lockstep_error::{Error, Result};
use lockstep_files::{folder_of, names_in};
use ureq::tls::{RootCerts, TlsConfig};

pub struct Repository {
    pub id: String,
    /// Paths from the repository's root.
    pub files: BTreeSet<String>,
    commit: String,
    is_offline: bool,
}

impl Repository {
    pub fn open(id: &str, revision: Option<&str>, _progress: bool) -> Result<Self> {
        let revision = revision.unwrap_or("main");
        let reference = cache(id).join("refs").join(revision);
        let mut files = BTreeSet::new();
        if env::var("HF_HUB_OFFLINE").is_ok_and(|value| value == "1") {
            let commit = fs::read_to_string(reference)
                .map_err(|_| Error::environment(format!("{id} is no file or folder, and is not in the Hub's cache")))?;
            let snapshot = cache(id).join("snapshots").join(&commit);
            for name in names_in(&snapshot) {
                files.extend(names_in(&snapshot.join(&name)).iter().map(|inner| format!("{name}/{inner}")));
                files.insert(name);
            }
            return Ok(Self { id: id.into(), files, commit, is_offline: true });
        }
        let listing = get(&format!("api/models/{id}/revision/{revision}"))?;
        let listing: serde_json::Value = serde_json::from_reader(listing).map_err(Error::environment)?;
        for file in listing["siblings"].as_array().into_iter().flatten() {
            files.extend(file["rfilename"].as_str().map(String::from));
        }
        let commit = listing["sha"].as_str().unwrap_or(revision).to_owned();
        let noted = fs::create_dir_all(folder_of(&reference)).and_then(|()| fs::write(&reference, &commit));
        noted.map_err(|cause| Error::writing(&reference, cause))?;
        Ok(Self { id: id.into(), files, commit, is_offline: false })
    }

    pub fn is_offline(&self) -> bool {
        self.is_offline
    }

    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        let path = cache(&self.id).join("snapshots").join(&self.commit).join(file);
        if !self.is_offline && !path.exists() {
            let mut body = get(&format!("{}/resolve/{}/{file}", self.id, self.commit))?;
            let mut save = || {
                fs::create_dir_all(folder_of(&path))?;
                let mut partial = tempfile::NamedTempFile::new_in(folder_of(&path))?;
                io::copy(&mut body, &mut partial)?;
                partial.persist(&path).map_err(io::Error::from)
            };
            save().map_err(|cause| Error::writing(&path, cause))?;
        }
        Ok(path)
    }
}

fn cache(id: &str) -> PathBuf {
    let usual = || dirs::home_dir().unwrap_or_default().join(".cache/huggingface");
    let home = env::var_os("HF_HOME").map_or_else(usual, PathBuf::from);
    home.join("hub").join(format!("models--{}", id.replace('/', "--")))
}

fn get(path: &str) -> Result<impl io::Read + use<>> {
    let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder().tls_config(tls).build().new_agent();
    let response = agent.get(format!("{endpoint}/{path}")).call();
    let response = response.map_err(|cause| Error::environment(format!("cannot reach the Hub for {path}: {cause}")))?;
    Ok(response.into_body().into_reader())
}
