//! `lockstep-torch`: runs graphs on libtorch for `lockstep`, which starts it. It is the only user of tch.

mod archive;
mod arrays;
mod attention;
mod interpret;
mod weights;

use std::error::Error;
use std::io;
use std::process::ExitCode;

use lockstep_graph::{Graph, Stage};
use lockstep_worker::wire::{self, Call, Named, Reply};

use archive::Archives;
use weights::Weights;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    if arguments.next().as_deref() != Some(wire::VERSION) {
        eprintln!("This is the worker of lockstep {}, and only that version of `lockstep` can use it.", wire::VERSION);
        return ExitCode::FAILURE;
    }
    arguments.next().and_then(|threads| threads.parse().ok()).into_iter().for_each(tch::set_num_threads);
    let _no_gradients = tch::no_grad_guard();

    let (mut requests, mut replies, mut state) = (io::stdin().lock(), io::stdout().lock(), State::default());
    // The end of the pipe is the sign to stop, however `lockstep` ended.
    while let Ok((call, arrays)) = wire::receive(&mut requests) {
        let (reply, arrays): (Reply, _) = match state.serve(call, arrays) {
            Ok(arrays) => (Ok(()), arrays),
            // What follows is a C++ stack trace.
            Err(cause) => {
                (Err(cause.to_string().split("\nException raised from").next().unwrap_or_default().into()), Vec::new())
            }
        };
        if wire::send(&mut replies, &reply, &arrays).is_err() {
            break;
        }
    }
    ExitCode::SUCCESS
}

#[derive(Default)]
struct State {
    graphs: Vec<(Stage, Graph)>,
    weights: Weights,
    archives: Archives,
}

impl State {
    fn serve(&mut self, call: Call, arrays: Named) -> Result<Named> {
        let graph =
            |stage| self.graphs.iter().find(|(own, _)| *own == stage).map(|(_, graph)| graph).ok_or("no such graph");
        match call {
            Call::Keep => arrays.iter().try_for_each(|(name, array)| self.weights.keep(name, array))?,
            Call::Reset => *self = Self::default(),
            Call::Load { graphs, mapped } => {
                self.weights.load(&mapped, graphs.iter().map(|(_, graph)| graph))?;
                self.graphs = graphs;
            }
            Call::Run { stage, arithmetic, trace } => {
                return interpret::run(graph(stage)?, &mut self.weights, arithmetic, &arrays, trace);
            }
            Call::Unpack { archive, to } => archive::unpack(&archive, &to)?,
            Call::Parameters(path) => return self.archives.parameters(&path),
            Call::Forward(path) => return self.archives.forward(&path, &arrays, graph(Stage::Whole)?),
        }
        Ok(Vec::new())
    }
}
