//! Decides what happens to each file in the destination. It changes nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, ErrorKind, Result};
use lockstep_interface::names::{ENCODER_FILE, MERGED_DECODER_FILE, MODEL_FILE};
use lockstep_session::onnx_files;

use super::disk::{self, Listing};
use super::journal::{Added, Displaced, Journal};
use super::manifest::{self, Digests, Manifest};
use super::version1::Version1Export;
use crate::companions;

/// The folders in which consumers look for graphs, as prefixes of names.
const LAYOUTS: [&str; 2] = ["", "onnx/"];
/// The graphs that consumers load unasked. One that stayed would be served in place of the new export, or with it.
const CONVENTIONAL_GRAPHS: [&str; 5] =
    [MODEL_FILE, ENCODER_FILE, MERGED_DECODER_FILE, "decoder_model.onnx", "decoder_with_past_model.onnx"];
/// What exporters add to a graph's name for the file with its weights.
const DATA_SUFFIXES: [&str; 2] = ["_data", ".data"];
/// Keeps the files of a version 1 export that had to make way. A number is added if the name is taken.
const BACKUP_FOLDER: &str = ".lockstep-replaced";

pub struct Planner<'a> {
    pub destination: &'a Path,
    /// The folder with the new export.
    pub staged: PathBuf,
    pub source_files: &'a BTreeSet<PathBuf>,
    pub is_in_place: bool,
    pub force: bool,
    pub digests: &'a Digests,
}

#[derive(Default)]
pub struct PublishPlan {
    pub journal: Journal,
    /// What the destination's manifest becomes.
    pub manifest: Manifest,
    /// Folders of the earlier export that the new one does not have, outermost first.
    pub stale_folders: Vec<String>,
    pub warnings: Vec<String>,
}

/// Whose a file in the destination is.
#[derive(Clone, Copy)]
enum Owner {
    /// The checkpoint that is being converted.
    Source,
    /// Lockstep wrote it, and nobody has changed it.
    Lockstep,
    /// A version 1 export lists it, which proves nothing.
    Unproven,
    User,
}

/// What becomes of a file in the destination.
#[derive(Clone, Copy)]
enum Action {
    /// It stays, and the new export's file of that name is dropped.
    Keep,
    /// It is deleted, and the new export's file of that name, if there is one, takes its place.
    Replace,
    /// The same, but it is moved to the backup folder.
    BackUp,
    Refuse,
}

fn decide(owner: Owner, is_identical: bool, is_graph: bool, force: bool) -> Action {
    match owner {
        Owner::Source => Action::Keep,
        Owner::Lockstep => Action::Replace,
        Owner::Unproven if is_identical => Action::Replace,
        Owner::Unproven => Action::BackUp,
        // Nobody else writes a graph with exactly our bytes, but the user may well have a copy of a config.
        Owner::User if is_identical && is_graph => Action::Replace,
        Owner::User if is_identical => Action::Keep,
        Owner::User if force => Action::Replace,
        Owner::User => Action::Refuse,
    }
}

/// What is known of the export that is in the destination now.
struct Earlier {
    manifest: Manifest,
    version1: Version1Export,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<PublishPlan> {
        let staged = Listing::of(&self.staged)?;
        let earlier = self.earlier(&staged)?;
        let mut plan = PublishPlan::default();
        self.plan_folders(&staged, &earlier.manifest, &mut plan)?;

        let backup_folder = self.free_backup_folder()?;
        let mut in_the_way = Vec::new();
        for name in self.names_at_stake(&staged, &earlier) {
            let path = self.destination.join(&name);
            let is_staged = staged.files.contains(&name);
            match disk::entry_at(&path)? {
                None => {}
                Some(found) if found.is_dir() && is_staged => return Err(wrong_kind(&path, "a folder", "a file")),
                Some(found) if found.is_dir() => continue,
                Some(_) => {
                    let owner = self.owner(&name, &earlier)?;
                    // Our own files are replaced whatever they hold, so they need not be compared.
                    let is_identical = is_staged && !matches!(owner, Owner::Lockstep) && self.is_identical(&name)?;
                    match decide(owner, is_identical, is_graph(&name), self.force) {
                        Action::Replace => plan.displace(&name, None),
                        Action::BackUp => plan.displace(&name, Some(format!("{backup_folder}/{name}"))),
                        Action::Refuse => in_the_way.push(path.display().to_string()),
                        Action::Keep => {
                            self.keep(name, is_staged && !is_identical, &earlier.manifest, &mut plan)?;
                            continue;
                        }
                    }
                }
            }
            if is_staged {
                plan.journal.added.push(Added { name, digest: None });
            }
        }
        if !in_the_way.is_empty() {
            return Err(refusal(&in_the_way));
        }
        self.plan_backup(backup_folder, &mut plan);
        self.note_other_graphs(&staged, &mut plan);
        self.order(&mut plan)?;
        Ok(plan)
    }

    /// The files that consumers read, that `plan` leaves in the destination, and that the export does not have as they are.
    pub fn staying_companions(&self, plan: &PublishPlan) -> Result<Vec<String>> {
        let mut staying = Vec::new();
        // Consumers of a graph in the subfolder may look beside it first.
        let places = LAYOUTS.into_iter().filter(|place| self.staged.join(place).is_dir());
        let names = places.flat_map(|place| companions::file_names().map(move |name| format!("{place}{name}")));
        for name in names.filter(|name| self.destination.join(name).is_file()) {
            let goes = plan.journal.displaced.iter().any(|displaced| displaced.name == name);
            if !goes && !self.is_identical(&name)? {
                staying.push(name);
            }
        }
        Ok(staying)
    }

    fn earlier(&self, staged: &Listing) -> Result<Earlier> {
        let manifest = match Manifest::read(self.destination) {
            Ok(manifest) => manifest,
            Err(error) if error.kind() == ErrorKind::Environment => return Err(error),
            Err(_) if self.force => None,
            Err(error) if error.hint().is_some() => return Err(error),
            Err(error) => return Err(error.with_hint("pass --force to replace it, with whatever else is in the way")),
        };
        Ok(match manifest {
            Some(manifest) => Earlier { manifest, version1: Version1Export::default() },
            None => Earlier {
                manifest: Manifest::default(),
                version1: Version1Export::find(self.destination, &conventional_graphs(), &staged.files),
            },
        })
    }

    /// The new export's files, the earlier one's, and any graph that consumers would load.
    fn names_at_stake(&self, staged: &Listing, earlier: &Earlier) -> BTreeSet<String> {
        let mut names = staged.files.clone();
        names.extend(earlier.manifest.files.keys().chain(&earlier.version1.listed).cloned());
        for graph in conventional_graphs() {
            let is_unlisted = !earlier.manifest.files.contains_key(&graph) && self.destination.join(&graph).exists();
            if is_unlisted {
                names.extend(DATA_SUFFIXES.map(|suffix| format!("{graph}{suffix}")));
            }
            names.insert(graph);
        }
        names.remove(manifest::FILE);
        names
    }

    fn owner(&self, name: &str, earlier: &Earlier) -> Result<Owner> {
        let is_source = self.destination.join(name).canonicalize().is_ok_and(|path| self.source_files.contains(&path));
        Ok(if is_source {
            Owner::Source
        } else if self.is_as_written(name, &earlier.manifest)? || earlier.version1.graphs.contains(name) {
            Owner::Lockstep
        } else if earlier.version1.listed.contains(name) {
            Owner::Unproven
        } else if self.is_in_place && companions::file_names().any(|companion| companion == name) {
            // `--config` or `--tokenizer` stood in for it.
            Owner::Source
        } else {
            Owner::User
        })
    }

    fn is_as_written(&self, name: &str, manifest: &Manifest) -> Result<bool> {
        match manifest.files.get(name) {
            Some(written) => self.digests.matches(&self.destination.join(name), written),
            None => Ok(false),
        }
    }

    /// Whether the destination's file, or the one that it links to, holds the same as the staged one.
    fn is_identical(&self, name: &str) -> Result<bool> {
        let (old, new) = (self.destination.join(name), self.staged.join(name));
        let size = |path: &Path| path.metadata().ok().filter(|found| found.is_file()).map(|file| file.len());
        Ok(size(&old) == size(&new) && self.digests.of(&old)? == self.digests.of(&new)?)
    }

    fn keep(&self, name: String, differs: bool, earlier: &Manifest, plan: &mut PublishPlan) -> Result<()> {
        if differs {
            plan.warnings.push(format!(
                "{name} is the checkpoint's own file and stays as it is, though the export's would differ"
            ));
        }
        // A file of ours stays ours after it has served as a source.
        if let Some(written) = earlier.files.get(&name)
            && self.is_as_written(&name, earlier)?
        {
            plan.manifest.files.insert(name, written.clone());
        }
        Ok(())
    }

    fn plan_folders(&self, staged: &Listing, earlier: &Manifest, plan: &mut PublishPlan) -> Result<()> {
        for name in &staged.folders {
            let path = self.destination.join(name);
            let is_new = !disk::is_taken(&path)?;
            if is_new {
                plan.journal.folders.push(name.clone());
            } else if !path.is_dir() {
                return Err(wrong_kind(&path, "a file", "a folder"));
            }
            if is_new || earlier.folders.contains(name) {
                plan.manifest.folders.insert(name.clone());
            }
        }
        plan.stale_folders = earlier.folders.difference(&staged.folders).cloned().collect();
        Ok(())
    }

    fn free_backup_folder(&self) -> Result<String> {
        let mut name = BACKUP_FOLDER.to_owned();
        let mut number = 1;
        while disk::is_taken(&self.destination.join(&name))? {
            number += 1;
            name = format!("{BACKUP_FOLDER}-{number}");
        }
        Ok(name)
    }

    fn plan_backup(&self, folder: String, plan: &mut PublishPlan) {
        let backed_up = plan.journal.displaced.iter().filter(|file| file.backup.is_some());
        let names: Vec<_> = backed_up.map(|file| file.name.as_str()).collect();
        if !names.is_empty() {
            plan.warnings.push(format!(
                "the earlier export has no manifest to show that you did not change them, so {} went to {}",
                names.join(", "),
                self.destination.join(&folder).display()
            ));
            plan.journal.folders.push(folder);
        }
    }

    /// Such as a quantized copy of the earlier export. Nothing loads it unasked, so it is not in the way.
    fn note_other_graphs(&self, staged: &Listing, plan: &mut PublishPlan) {
        for layout in LAYOUTS {
            for file in onnx_files(&self.destination.join(layout)) {
                let name = format!("{layout}{file}");
                let goes = plan.journal.displaced.iter().any(|displaced| displaced.name == name);
                if !goes && !staged.files.contains(&name) {
                    plan.warnings.push(format!("{name} is not part of this export, and stays unchecked beside it"));
                }
            }
        }
    }

    /// Graphs leave first and arrive last, so that a consumer never finds one beside another export's files. The
    /// manifest does the opposite, so that it always describes the files that are there.
    fn order(&self, plan: &mut PublishPlan) -> Result<()> {
        plan.journal.displaced.sort_by_key(|file| !file.name.ends_with(".onnx"));
        if let Some(found) = disk::entry_at(&self.destination.join(manifest::FILE))? {
            if found.is_dir() {
                return Err(wrong_kind(&self.destination.join(manifest::FILE), "a folder", "a file"));
            }
            plan.displace(manifest::FILE, None);
        }
        plan.journal.added.sort_by_key(|file| file.name.ends_with(".onnx"));
        plan.journal.added.insert(0, Added { name: manifest::FILE.into(), digest: None });
        Ok(())
    }

    /// Enters the new files' digests, which [`Self::plan`] leaves out so that an early look need not wait for them.
    pub fn add_digests(&self, plan: &mut PublishPlan) -> Result<()> {
        for file in plan.journal.added.iter_mut().filter(|file| file.name != manifest::FILE) {
            let digest = self.digests.of(&self.staged.join(&file.name))?;
            plan.manifest.files.insert(file.name.clone(), digest.clone());
            file.digest = Some(digest);
        }
        Ok(())
    }
}

impl PublishPlan {
    fn displace(&mut self, name: &str, backup: Option<String>) {
        self.journal.displaced.push(Displaced { name: name.into(), backup });
    }
}

fn conventional_graphs() -> Vec<String> {
    LAYOUTS.iter().flat_map(|layout| CONVENTIONAL_GRAPHS.map(|name| format!("{layout}{name}"))).collect()
}

pub fn is_graph(name: &str) -> bool {
    name.ends_with(".onnx") || name.ends_with(".onnx_data")
}

fn refusal(paths: &[String]) -> Error {
    let (is, it) = if paths.len() == 1 { ("is", "it") } else { ("are", "them") };
    Error::input(format!(
        "{} {is} in the way and would be overwritten or removed, but Lockstep did not write {it}, or someone has \
         changed {it} since",
        paths.join(", ")
    ))
    .with_hint(format!("convert into a folder of its own, or pass --force to replace {it}"))
}

fn wrong_kind(path: &Path, found: &str, needed: &str) -> Error {
    Error::input(format!("{} is {found}, where the export needs {needed}", path.display()))
        .with_hint("move it away, or convert into a folder of its own")
}
