//! The user's samples in a recording: their texts, labels and tokens, with the reference's decisions.

use std::convert::identity;
use std::ops::Range;
use std::slice;

use lockstep_error::{Error, Result};
use lockstep_interface::{Backend, Stage};
use lockstep_metrics::Decision;
use lockstep_text::Tokenizer;
use serde::{Deserialize, Serialize};

use super::file::damaged;
use super::record::Recorder;
use super::{RecordedOutput, Recording};
use crate::findings::Findings;
use crate::report::FileHash;
use crate::samples::{Chunk, Outputs, Totals, deciding_ports, for_each_chunk, goal, read};
use crate::{LiveCheck, Samples, Settings};

/// A recording is read whole, and is meant to be committed.
const MAX_SAMPLES: usize = 100_000;

#[derive(Serialize, Deserialize)]
struct RecordedChunk {
    chunk: Chunk,
    /// For each batch, some elements of the outputs that decide it.
    outputs: Vec<Vec<RecordedOutput>>,
    /// For each item, the decision and its part of the recording's values.
    decisions: Vec<(Decision, Range<usize>)>,
}

impl Recorder {
    pub fn add_samples(&mut self, check: &mut LiveCheck<'_>, samples: &Samples) -> Result<()> {
        let (plan, source) = (check.plan.clone(), samples.file.path.display().to_string());
        refuse_too_many(samples).map_err(|error| error.within(&source))?;
        self.recording.header.samples_file = FileHash::if_file(&samples.file.path)?;
        let interface = plan.interface;
        // Scoring now refuses a label that no later check could read.
        let mut totals = Totals::new(interface, None, source, plan.settings.progress);
        for_each_chunk(&plan, &samples.texts(), samples.batching, identity, |mut chunk| {
            let (mut readings, mut outputs) = (chunk.slots(), Vec::new());
            for batch in &mut chunk.batches {
                let [singles, doubles] = self.run(check, slice::from_mut(&mut batch.case))?.map(|steps| steps.concat());
                let (ports, mut kept) = (deciding_ports(interface, &singles)?, Vec::new());
                for (step, (single, double)) in singles.iter().zip(&doubles).enumerate() {
                    for port in ports.iter().filter(|_| single.call.stage != Stage::Encoder) {
                        kept.push(self.keep(&batch.case, step, port, single, double)?);
                    }
                }
                outputs.push(kept);
                readings
                    .fill(batch, Outputs::of(interface, &ports, &singles)?.read(batch, &chunk.items, read(interface))?);
                totals.advance(batch);
            }
            let decisions = readings.decide(goal(interface), &chunk.items);
            totals.add(&chunk, decisions.clone(), decisions.clone())?;
            self.add_chunk(chunk, outputs, decisions.into_iter().flatten())
        })
    }

    fn add_chunk(
        &mut self,
        chunk: Chunk,
        outputs: Vec<Vec<RecordedOutput>>,
        decisions: impl Iterator<Item = Decision>,
    ) -> Result<()> {
        let Recording { chunks, decisions: values, .. } = &mut self.recording;
        let store = |decision: Decision| {
            let start = values.len();
            values.extend(&decision.values);
            (decision, start..values.len())
        };
        let recorded = RecordedChunk { chunk, outputs, decisions: decisions.map(store).collect() };
        serde_json::to_writer(&mut *chunks, &recorded).map_err(Error::environment)?;
        chunks.push(b'\n');
        Ok(())
    }
}

fn refuse_too_many(samples: &Samples) -> Result<()> {
    let mut count = 0;
    samples.file.for_each(&mut |_| {
        count += 1;
        if count <= MAX_SAMPLES {
            return Ok(());
        }
        Err(Error::input(format!("a recording holds at most {MAX_SAMPLES} samples"))
            .with_hint(format!("pass --limit {MAX_SAMPLES}, or fewer")))
    })
}

impl Recording {
    /// The `tokenizer` only spells out the tokens that changed.
    pub(super) fn replay_samples<'a>(
        &'a self,
        export: &mut dyn Backend,
        tokenizer: Option<&Tokenizer>,
        settings: &Settings,
        findings: &mut Findings<'a>,
    ) -> Result<()> {
        let interface = &self.header.interface;
        let mut totals = Totals::new(interface, tokenizer, "the recording".into(), settings.progress);
        for line in self.chunks.split_inclusive(|&byte| byte == b'\n') {
            let RecordedChunk { mut chunk, outputs, decisions } = self.parse_chunk(line)?;
            let mut readings = chunk.slots();
            for (batch, outputs) in chunk.batches.iter_mut().zip(&outputs) {
                batch.case.is_batch_of_samples = true;
                let steps = findings.run_export(&mut batch.case, export);
                let outcomes = self.measure_case(&batch.case, outputs, &steps, settings, findings)?;
                let is_readable = outcomes.len() == outputs.len() && outcomes.iter().all(|each| each.measured.is_ok());
                findings.add(&batch.case, outcomes);
                if is_readable {
                    let outputs = Outputs::of(interface, &deciding_ports(interface, &steps)?, &steps)?;
                    readings.fill(batch, outputs.read(batch, &chunk.items, read(interface))?);
                }
                totals.advance(batch);
            }
            let with_values = |(mut decision, values): (Decision, Range<usize>)| {
                decision.values = self.decisions[values].into();
                Some(decision)
            };
            let expected = decisions.into_iter().map(with_values).collect();
            totals.add(&chunk, expected, readings.decide(goal(interface), &chunk.items))?;
        }
        totals.finish(findings.report);
        Ok(())
    }

    fn parse_chunk(&self, line: &[u8]) -> Result<RecordedChunk> {
        let recorded: RecordedChunk = serde_json::from_slice(line).map_err(damaged)?;
        let RecordedChunk { chunk, outputs, decisions } = &recorded;
        let has_values = |(_, values): &(Decision, Range<usize>)| self.decisions.get(values.clone()).is_some();
        let is_consistent = chunk.is_consistent()
            && (outputs.len(), decisions.len()) == (chunk.batches.len(), chunk.items.len())
            && chunk.batches.iter().all(|batch| batch.case.fits(&self.header.interface))
            && outputs.iter().all(|kept| !kept.is_empty() && kept.iter().all(|output| self.holds(output)))
            && decisions.iter().all(has_values);
        if is_consistent { Ok(recorded) } else { Err(damaged("its samples do not fit its tensors")) }
    }
}
