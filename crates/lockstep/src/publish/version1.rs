//! An export from before there were manifests.
//!
//! Its graphs are known by their metadata. That also lists the files that *may* belong to the export, with no hashes,
//! and names a tokenizer's files even if the model had none. A listed file may therefore be the user's.

use std::collections::BTreeSet;
use std::path::Path;

use lockstep_checkpoint::holds_weights;
use lockstep_files::check_inside;
use lockstep_session::Part;

use crate::metadata::Metadata;

/// Listed whether or not they were written.
const ALWAYS_LISTED: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"];

#[derive(Default)]
pub struct Version1Export {
    /// The graphs and their data files.
    pub graphs: BTreeSet<String>,
    /// The other files that may belong to it.
    pub listed: BTreeSet<String>,
}

impl Version1Export {
    /// Looks at those of `graph_names` that are in `folder`. It is empty if none is ours of version 1.
    pub fn find(folder: &Path, graph_names: &[String], staged: &BTreeSet<String>) -> Self {
        let mut export = Self::default();
        for name in graph_names {
            let path = folder.join(name);
            if let Some((part, listed)) = read_graph(&path) {
                let is_used = |file: &String| part.files().contains(&folder.join(file));
                export.graphs.extend([name.clone(), format!("{name}_data")].into_iter().filter(is_used));
                export.listed.extend(listed.into_iter().filter(|file| check_inside(file, &path).is_ok()));
            }
        }
        if !export.listed.is_empty() && holds_weights(folder) {
            // It was converted in place, so the listed files are the checkpoint's.
            export.listed.clear();
        }
        let brings_tokenizer = ALWAYS_LISTED.iter().any(|name| staged.contains(*name));
        if !brings_tokenizer {
            // The user may have supplied the tokenizer that the model lacks, and it clashes with nothing.
            export.listed.retain(|name| !ALWAYS_LISTED.contains(&name.as_str()));
        }
        export
    }
}

/// With the files that its metadata lists.
fn read_graph(graph: &Path) -> Option<(Part, Vec<String>)> {
    if !graph.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let part = Part::read(graph).ok()?;
    // Tools that rewrite a graph, such as a quantizer, keep its metadata but sign it with their own name.
    if !part.is_by_lockstep() {
        return None;
    }
    let listed = Metadata::of(&part).ok()??.into_version1_files()?;
    Some((part, listed))
}
