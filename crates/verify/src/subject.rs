//! The export under test.

use lockstep_interface::{Precision, Stage};
use lockstep_session::{Export, Runtime};

#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub export: &'a Export,
    pub runtime: &'a Runtime,
    pub precisions: Precisions,
}

/// The types whose rules an export is judged by.
#[derive(Clone, Copy)]
pub struct Precisions {
    /// The smallest of any part. A decoder inherits its encoder's loss, so this is also the decoder's.
    pub whole: Precision,
    /// An encoder may be wider than its decoder.
    pub encoder: Precision,
}

impl Precisions {
    pub fn all(precision: Precision) -> Self {
        Self { whole: precision, encoder: precision }
    }

    pub(crate) fn of(self, stage: Stage) -> Precision {
        if stage == Stage::Encoder { self.encoder } else { self.whole }
    }
}
