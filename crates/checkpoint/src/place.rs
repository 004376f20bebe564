//! A folder or a Hub repository, behind one way to list and fetch files.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use lockstep_error::{Error, Result};
use lockstep_files::{folder_of, names_in};
use lockstep_hub::Repository;

#[derive(Clone)]
pub struct Place {
    root: Root,
    /// The file in it that the user named, if they named one.
    chosen: Option<String>,
}

#[derive(Clone)]
enum Root {
    Folder(PathBuf),
    /// `subfolder` is empty or ends in a slash.
    Hub {
        repository: Rc<Repository>,
        subfolder: String,
    },
}

impl Place {
    /// What exists on disk wins over a Hub id of the same spelling.
    pub fn find(name: &str, revision: Option<&str>, progress: bool) -> Result<Self> {
        let path = Path::new(name);
        if !path.exists() {
            if !lockstep_hub::is_id(name) {
                let error = Error::input(format!("there is no file or folder {name:?}"));
                return Err(lockstep_hub::typo_hint(name).into_iter().fold(error, Error::with_hint));
            }
            let repository = Repository::open(name, revision, progress).map_err(Error::while_fetching)?;
            return Ok(Self {
                root: Root::Hub { repository: Rc::new(repository), subfolder: String::new() },
                chosen: None,
            });
        }
        if revision.is_some() {
            return Err(Error::input(format!("--revision is for Hub models, and {name} is on this disk")));
        }
        Ok(Self::on_disk(path))
    }

    pub fn on_disk(path: &Path) -> Self {
        if path.is_dir() {
            return Self { root: Root::Folder(path.to_owned()), chosen: None };
        }
        Self {
            root: Root::Folder(folder_of(path).to_owned()),
            chosen: path.file_name().map(|name| name.to_string_lossy().into()),
        }
    }

    pub fn chosen_file(&self) -> Option<&str> {
        self.chosen.as_deref()
    }

    pub fn without_chosen_file(&self) -> Self {
        Self { root: self.root.clone(), chosen: None }
    }

    pub fn folder(&self) -> Option<&Path> {
        match &self.root {
            Root::Folder(folder) => Some(folder),
            Root::Hub { .. } => None,
        }
    }

    pub fn within(&self, name: &str) -> Self {
        let root = match &self.root {
            _ if name.is_empty() => return self.clone(),
            Root::Folder(folder) => Root::Folder(folder.join(name)),
            Root::Hub { repository, subfolder } => {
                Root::Hub { repository: repository.clone(), subfolder: format!("{subfolder}{name}/") }
            }
        };
        Self { root, chosen: None }
    }

    pub fn has(&self, name: &str) -> bool {
        match &self.root {
            Root::Folder(folder) => folder.join(name).is_file(),
            Root::Hub { repository, subfolder } => repository.files.contains(&format!("{subfolder}{name}")),
        }
    }

    /// The names directly inside, of files and on disk of folders too.
    pub fn names(&self) -> BTreeSet<String> {
        match &self.root {
            Root::Folder(folder) => names_in(folder),
            Root::Hub { repository, subfolder } => {
                let below = repository.files.iter().filter_map(|file| file.strip_prefix(subfolder));
                below.filter(|name| !name.contains('/')).map(String::from).collect()
            }
        }
    }

    /// The file's path on disk, after a download if need be.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        match &self.root {
            Root::Folder(folder) => Ok(folder.join(name)),
            Root::Hub { repository, subfolder } => {
                repository.fetch(&format!("{subfolder}{name}")).map_err(Error::while_fetching)
            }
        }
    }

    pub fn fetch_if_present(&self, name: &str) -> Result<Option<PathBuf>> {
        self.has(name).then(|| self.fetch(name)).transpose()
    }

    /// Whether files may be missing only because the Hub could not be asked.
    pub fn is_offline_copy(&self) -> bool {
        matches!(&self.root, Root::Hub { repository, .. } if repository.is_offline())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.root {
            Root::Folder(folder) => folder.display().fmt(f),
            Root::Hub { repository, subfolder } => {
                f.write_str(format!("{}/{subfolder}", repository.id).trim_end_matches('/'))
            }
        }
    }
}
