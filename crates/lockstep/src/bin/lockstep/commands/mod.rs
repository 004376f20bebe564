//! One file for each command: its own flags, its call of the library, and how it prints the result.

mod bench;
mod check;
mod convert;
mod doctor;
mod generate;
mod inspect;
mod record;
mod run;
mod tokenize;
mod verify;

pub use bench::Bench;
pub use check::Check;
pub use convert::Convert;
pub use doctor::Doctor;
pub use generate::Generate;
pub use inspect::Inspect;
pub use record::Record;
pub use run::Run;
pub use tokenize::Tokenize;
pub use verify::{Compare, Verify};
