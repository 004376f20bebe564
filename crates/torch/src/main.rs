//! `lockstep-torch`: runs graphs on libtorch for `lockstep`, which starts it. It is the only user of tch.

mod archive;
mod arrays;
mod attention;
mod calibrate;
mod interpret;
mod linear;
mod padding;
mod run;
mod weights;

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::process::ExitCode;

use lockstep_graph::Graph;
use lockstep_interface::{Calibration, Stage};
use lockstep_wire::{self as wire, Call, Named, Reply, Served};
use tch::Tensor;

use archive::Archives;
use arrays::Outgoing;
use weights::Weights;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    if arguments.next().as_deref() != Some(wire::BUILD) {
        eprintln!("This is the worker of lockstep {}, and only that build of `lockstep` can use it.", wire::BUILD);
        return ExitCode::FAILURE;
    }
    arguments.next().and_then(|threads| threads.parse().ok()).into_iter().for_each(tch::set_num_threads);
    let _no_gradients = tch::no_grad_guard();

    let (mut requests, mut replies, mut state) = (io::stdin().lock(), io::stdout().lock(), State::default());
    // The end of the pipe is the sign to stop, however `lockstep` ended.
    while let Ok((call, batches)) = wire::receive(&mut requests) {
        let (reply, batches): (Reply, _) = match state.serve(call, &batches).and_then(outgoing) {
            Ok(batches) => {
                let calibration = std::mem::take(&mut state.calibration);
                (Ok(Served { without_onednn: linear::take_onednn_failure(), calibration }), batches)
            }
            // What follows is a C++ stack trace.
            Err(cause) => {
                (Err(cause.to_string().split("\nException raised from").next().unwrap_or_default().into()), Vec::new())
            }
        };
        if wire::send(&mut replies, &reply, &batches).is_err() {
            break;
        }
    }
    ExitCode::SUCCESS
}

fn outgoing(batches: Vec<Named<Tensor>>) -> Result<Vec<Named<Outgoing>>> {
    let named = |(name, tensor): (String, Tensor)| Ok((name, Outgoing::new(&tensor)?));
    batches.into_iter().map(|batch| batch.into_iter().map(named).collect()).collect()
}

#[derive(Default)]
struct State {
    graphs: BTreeMap<Stage, Graph>,
    weights: Weights,
    archives: Archives,
    /// For the next reply.
    calibration: Calibration,
}

impl State {
    fn serve(&mut self, call: Call, batches: &[Named]) -> Result<Vec<Named<Tensor>>> {
        let graph = |stage| self.graphs.get(&stage).ok_or("no such graph");
        match call {
            Call::Keep => batches.iter().flatten().try_for_each(|(name, array)| self.weights.keep(name, array))?,
            Call::Reset => *self = Self::default(),
            Call::Load { graphs, mapped } => {
                mapped.iter().try_for_each(|weight| self.weights.map(weight))?;
                self.graphs = graphs;
            }
            Call::Run { stage, arithmetic, trace } => {
                return run::run(graph(stage)?, stage, &self.weights, arithmetic, batches, trace);
            }
            Call::Calibrate { stage, losses } => {
                self.calibration = calibrate::calibrate(graph(stage)?, stage, &self.weights, batches, &losses)?;
            }
            Call::Parameters(path) => return Ok(vec![self.archives.parameters(&path)?]),
            Call::Forward(path) => {
                let graph = graph(Stage::Whole)?;
                return batches.iter().map(|inputs| self.archives.forward(&path, inputs, graph)).collect();
            }
        }
        Ok(Vec::new())
    }
}
