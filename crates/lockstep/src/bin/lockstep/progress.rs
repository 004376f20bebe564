//! Progress bars on standard error, which appear only on a terminal.

use std::io::{self, Write};

use indicatif::{ProgressFinish, ProgressStyle};
use lockstep::{ProgressBar, ProgressDisplay, ProgressUnit};
use lockstep_verify::report::printable;

pub struct Terminal;

struct Bar(indicatif::ProgressBar);

impl ProgressDisplay for Terminal {
    fn start(&self, name: &str, unit: ProgressUnit) -> Option<Box<dyn ProgressBar>> {
        let template = match unit {
            ProgressUnit::Bytes => "{msg} {wide_bar} {bytes}/{total_bytes} {eta}",
            ProgressUnit::Samples => "{spinner} {pos} {msg}, {elapsed}",
            _ => "{wide_bar} {pos}/{len}",
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = indicatif::ProgressBar::no_length().with_style(style).with_message(printable(name));
        Some(Box::new(Bar(bar.with_finish(ProgressFinish::AndClear))))
    }

    fn note(&self, line: &str) {
        // Nobody may be reading.
        writeln!(io::stderr(), "{}", printable(line)).ok();
    }
}

impl ProgressBar for Bar {
    fn update(&self, done: u64, total: Option<u64>) {
        if let Some(total) = total.filter(|&total| self.0.length() != Some(total)) {
            self.0.set_length(total);
        }
        self.0.set_position(done);
    }
}
