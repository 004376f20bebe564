//! How an export is written.

use std::path::PathBuf;

use lockstep::{ExportOptions, InputType, Layout, Precision};
use strum::VariantNames;

use super::one_of;

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "The export")]
pub struct ExportFlags {
    /// From 11, the default, to 23. int4 has at least 21
    #[arg(long)]
    opset: Option<i64>,
    /// Fix the sequence axis at this length
    #[arg(long, value_name = "N")]
    sequence_length: Option<usize>,
    /// The type of the integer inputs
    #[arg(long, default_value_t, value_name = "TYPE", value_parser = one_of::<InputType>(InputType::VARIANTS))]
    input_type: InputType,
    /// Skip the work on padding, with the same answers at real tokens
    #[arg(long)]
    optimize: bool,
    /// The type of the weights, or several to write side by side
    #[arg(long, default_value = "fp32", value_delimiter = ',', value_parser = one_of::<Precision>(Precision::VARIANTS))]
    dtype: Vec<Precision>,
    /// Samples to measure the model on for int4 and int8, in the place of the built-in text
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Where the ONNX files go: beside the config, as optimum has them, or in onnx/, as transformers.js and
    /// sentence-transformers look for them
    #[arg(long, default_value_t, value_parser = one_of::<Layout>(Layout::VARIANTS))]
    layout: Layout,
}

impl From<ExportFlags> for ExportOptions {
    fn from(flags: ExportFlags) -> Self {
        let ExportFlags { opset, sequence_length, input_type, optimize, dtype, calibration, layout } = flags;
        let (dtype, dtypes) = if let [only] = dtype[..] { (only, Vec::new()) } else { (Precision::default(), dtype) };
        Self { opset, sequence_length, input_type, optimize, dtype, dtypes, calibration, layout, force: false }
    }
}
