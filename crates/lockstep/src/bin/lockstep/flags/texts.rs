//! Users' texts: given one by one, or in a file of samples.

use std::path::PathBuf;

use lockstep::{SampleOptions, TextOptions};

const SAMPLES_HEADING: &str = "Samples";

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = SAMPLES_HEADING)]
pub struct SampleFlags {
    /// Text, TSV, CSV, JSON Lines, CoNLL or SQuAD
    #[arg(id = "samples", long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The column with the texts, where its name does not tell
    #[arg(long, value_name = "COLUMN")]
    text_column: Option<String>,
    /// The column with the second text of each pair
    #[arg(long, value_name = "COLUMN")]
    pair_column: Option<String>,
    /// The column with the labels
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<String>,
    /// Stop after this many samples
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct TextFlags {
    /// A text. Repeat it for more
    #[arg(long = "text", value_name = "TEXT", allow_hyphen_values = true)]
    texts: Vec<String>,
    /// The second text of a pair: one for each --text
    #[arg(long = "pair", value_name = "TEXT", allow_hyphen_values = true)]
    pairs: Vec<String>,
    #[command(flatten)]
    samples: SampleFlags,
}

impl From<SampleFlags> for SampleOptions {
    fn from(flags: SampleFlags) -> Self {
        let SampleFlags { file, text_column, pair_column, label_column, limit } = flags;
        Self { file, text_column, pair_column, label_column, limit }
    }
}

impl From<TextFlags> for TextOptions {
    fn from(flags: TextFlags) -> Self {
        Self { texts: flags.texts, pairs: flags.pairs, samples: flags.samples.into() }
    }
}
