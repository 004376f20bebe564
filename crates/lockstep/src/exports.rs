//! Finds the exports that `EXPORT` names: on this disk, or on the Hub.

use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{CONFIG, GENERATION_CONFIG, MODEL_SETTINGS, MODULES};
use lockstep_hub::Repository;
use lockstep_session::{Export, Part, SUBFOLDER, default_export, exports_among};
use lockstep_verify::report::{FileHash, list};

use crate::companions::tokenizer_file_names;

pub struct Exports {
    /// The file or folder on this disk. For a Hub id, that is in the cache.
    path: PathBuf,
    /// The ONNX files of each.
    files: Vec<Vec<PathBuf>>,
    /// What the user should know about the choice.
    pub note: Option<String>,
}

impl Exports {
    /// On disk, all of them; on the Hub, the one that consumers load by default. A `chosen` file picks one in either.
    pub fn find(name: &Path, chosen: Option<&Path>, progress: bool) -> Result<Self> {
        if let Some((id, revision)) = hub_id(name) {
            return Self::download(id, revision, chosen, progress);
        }
        let all = Export::list(name).map_err(|error| match lockstep_hub::typo_hint(&name.to_string_lossy()) {
            Some(hint) if !name.exists() => error.with_hint(hint),
            _ => error,
        })?;
        let files = match chosen {
            Some(chosen) => vec![choose(&all, name, chosen).map_err(|error| error.within(name.display()))?.to_vec()],
            None => all,
        };
        Ok(Self { path: name.into(), files, note: None })
    }

    fn download(id: &str, revision: Option<&str>, chosen: Option<&Path>, progress: bool) -> Result<Self> {
        let repository = Repository::open(id, revision, progress).map_err(Error::while_fetching)?;
        let fetch = |name: &str| repository.fetch(name).map_err(Error::while_fetching);
        let all = exports_among(&Vec::from_iter(repository.files.iter().cloned()));
        let names = match chosen {
            _ if all.is_empty() => {
                return Err(Error::input(format!("{id} on the Hub has no ONNX file, at its top or in {SUBFOLDER}/"))
                    .with_hint("make an export of it with `lockstep convert`"));
            }
            Some(chosen) => choose(&all, Path::new(""), chosen),
            None => default_export(&all).map_err(|error| error.with_hint("pick one with --file")),
        };
        let names = names.map_err(|error| error.within(id))?;

        let (mut files, mut path) = (Vec::new(), PathBuf::new());
        for name in names {
            let file = fetch(name)?;
            path = file.ancestors().nth(name.split('/').count()).unwrap_or(&file).into();
            let parts = Part::read(&file)?.files();
            for data in parts.iter().filter(|data| **data != file).filter_map(|data| data.strip_prefix(&path).ok()) {
                fetch(&data.to_string_lossy().replace('\\', "/"))?;
            }
            files.push(file);
        }
        for name in repository.files.iter().filter(|name| is_companion(name)) {
            fetch(name)?;
        }
        let others: Vec<_> = all.iter().flatten().filter(|name| !names.contains(name)).collect();
        let note = (chosen.is_none() && !others.is_empty())
            .then(|| format!("{id} also has {}, which --file picks in place of this export", list(&others, "and")));
        Ok(Self { path, files: vec![files], note })
    }

    /// Each export, with what a report calls it.
    pub fn read_all(&self) -> Result<Vec<(String, Export)>> {
        self.files.iter().map(|files| Ok((describe(files, &self.path), Export::read(&self.path, files)?))).collect()
    }

    /// The only one, or else the one that consumers load by default.
    pub fn read_default(&self) -> Result<Export> {
        let files = default_export(&self.files)
            .map_err(|error| error.within(self.path.display()).with_hint("pass the path of one"))?;
        Export::read(&self.path, files)
    }
}

/// The id and the revision in `OWNER/NAME` or `OWNER/NAME@REVISION`, unless `OWNER` is on this disk.
pub fn hub_id(name: &Path) -> Option<(&str, Option<&str>)> {
    let text = name.to_str()?;
    let (id, revision) = text.split_once('@').map_or((text, None), |(id, revision)| (id, Some(revision)));
    let (owner, _) = id.split_once('/')?;
    (lockstep_hub::is_id(id) && !Path::new(owner).exists()).then_some((id, revision))
}

/// A `chosen` file is named from the `folder`, or from its subfolder for ONNX files.
fn choose<'a, P: AsRef<Path>>(all: &'a [Vec<P>], folder: &Path, chosen: &Path) -> Result<&'a [P]> {
    let has_file = |files: &&Vec<P>| files.iter().any(|file| file.as_ref() == folder.join(chosen));
    let has_name = |files: &&Vec<P>| files.iter().any(|file| file.as_ref().ends_with(chosen));
    let found = all.iter().find(has_file).or_else(|| all.iter().find(has_name));
    found.map(Vec::as_slice).ok_or_else(|| {
        let all: Vec<_> = all.iter().flatten().collect();
        Error::input(format!("there is no such ONNX file as --file {}", chosen.display()))
            .with_hint(format!("it has {}", describe(&all, folder)))
    })
}

fn describe(files: &[impl AsRef<Path>], folder: &Path) -> String {
    let name =
        |file: &Path| file.strip_prefix(folder).ok().filter(|_| file != folder).unwrap_or(file).display().to_string();
    files.iter().map(|file| name(file.as_ref())).collect::<Vec<_>>().join(", ")
}

/// Whether a consumer of the graph may read the file at this path from the folder.
fn is_companion(path: &str) -> bool {
    match path.split_once('/') {
        None => companion_names().any(|known| known == path),
        Some((SUBFOLDER, name)) => companion_names().any(|known| known == name),
        // sentence-transformers numbers its modules' folders. The first has the trunk, whose weights are not needed.
        Some((module, name)) => match module.split_once('_').map(|(number, _)| number.parse::<u32>()) {
            Some(Ok(number)) => number > 0 || name == CONFIG,
            _ => false,
        },
    }
}

fn companion_names() -> impl Iterator<Item = &'static str> {
    [CONFIG, GENERATION_CONFIG, MODULES, MODEL_SETTINGS].into_iter().chain(tokenizer_file_names())
}

/// Of the graphs, their data, and the config and tokenizer beside them.
pub fn hash_files(export: &Export) -> Result<Vec<FileHash>> {
    let graphs = export.parts.iter().flat_map(Part::files);
    let companions = export.folders().flat_map(|folder| companion_names().map(|name| folder.join(name)));
    let hash = |path: PathBuf| {
        let name = path.strip_prefix(&export.folder).ok().or(path.file_name().map(Path::new)).unwrap_or(&path);
        FileHash::of(&path, name.display().to_string())
    };
    graphs.chain(companions).filter(|path| path.is_file()).map(hash).collect()
}
