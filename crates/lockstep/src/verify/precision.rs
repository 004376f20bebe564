//! Which type's rule an export is judged by.

use lockstep_error::Result;
use lockstep_interface::Precision;
use lockstep_session::{Export, Part};
use lockstep_verify::Precisions;
use lockstep_verify::report::{Blame, Report};

use crate::CheckOptions;
use crate::metadata::Metadata;

pub struct Stated {
    pub precisions: Precisions,
    /// What to tell the user if the export then fails, where the graph looks smaller than that.
    advice: Option<String>,
}

impl Stated {
    /// From `--dtype`, else the recording, else our metadata, else what the graph's products compute in.
    pub fn find(options: &CheckOptions, recorded: Option<Precision>, export: &Export) -> Result<Self> {
        // A quantizer keeps the metadata of the file that it starts from, but puts its own name on the result.
        let metadata = Metadata::of(export.first())?.filter(|_| export.parts.iter().all(Part::is_by_lockstep));
        let sources = [
            ("--dtype", options.dtype),
            ("the recording", recorded),
            ("the export's metadata", metadata.map(|metadata| metadata.options.precision)),
        ];
        let stated = sources.into_iter().find_map(|(source, precision)| Some((source, precision?)));
        let computed = export.computes_in();
        let precision = stated.map_or(computed, |(_, precision)| precision);
        let stored = export.parts.iter().map(Part::stores_in).max().unwrap_or_default();

        let advice = match stated {
            Some((source, _)) if computed > precision => Some(format!(
                "the graph's products compute in {computed}, but {source} states {precision}; if {computed} is meant, \
                 pass --dtype {computed}"
            )),
            _ if precision == Precision::Fp32 && stored > precision => Some(format!(
                "the graph stores some matrices in {stored}, which does not loosen the rule; if their loss is meant, \
                 pass --dtype {stored}"
            )),
            _ => None,
        };
        let encoder = if stated.is_some() { precision } else { export.first().computes_in() };
        Ok(Self { precisions: Precisions { whole: precision, encoder }, advice })
    }

    /// For two exports that are held to each other: the loss of either counts.
    pub fn or_smaller(self, other: Self) -> Self {
        let (own, others) = (self.precisions, other.precisions);
        Self {
            precisions: Precisions { whole: own.whole.max(others.whole), encoder: own.encoder.max(others.encoder) },
            ..self
        }
    }

    pub fn explain(self, report: &mut Report) {
        if report.outputs.iter().any(|output| !output.passed) {
            report.advice.extend(self.advice.filter(|_| report.blame != Some(Blame::Weights)));
        }
    }
}
