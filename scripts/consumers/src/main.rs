//! `consumers fastembed|tract EXPORT INPUT`: prints a JSON list of embeddings.
//!
//! fastembed's input is a JSON list of texts. tract's is a list of the graph's inputs, each a list of rows.

use std::path::Path;
use std::{env, fs};

use anyhow::{Result, bail};
use fastembed::{Pooling, TextEmbedding, TokenizerFiles, UserDefinedEmbeddingModel};
use tract_onnx::prelude::*;

fn main() -> Result<()> {
    let embeddings = match &env::args().collect::<Vec<_>>()[1..] {
        [name, export, input] if name == "fastembed" => with_fastembed(export.as_ref(), serde_json::from_str(input)?)?,
        [name, export, input] if name == "tract" => with_tract(export.as_ref(), serde_json::from_str(input)?)?,
        _ => bail!("usage: consumers fastembed|tract EXPORT INPUT"),
    };
    println!("{}", serde_json::to_string(&embeddings)?);
    Ok(())
}

fn with_fastembed(export: &Path, texts: Vec<String>) -> Result<Vec<Vec<f32>>> {
    let read = |name| fs::read(export.join(name));
    let files = TokenizerFiles {
        tokenizer_file: read("tokenizer.json")?,
        config_file: read("config.json")?,
        special_tokens_map_file: read("special_tokens_map.json")?,
        tokenizer_config_file: read("tokenizer_config.json")?,
    };
    let model = UserDefinedEmbeddingModel::new(read("model.onnx")?, files).with_pooling(Pooling::Mean);
    Ok(TextEmbedding::try_new_from_user_defined(model, Default::default())?.embed(texts, None)?)
}

/// The rows of the graph's last output.
fn with_tract(export: &Path, inputs: Vec<Vec<Vec<i64>>>) -> Result<Vec<Vec<f32>>> {
    let tensor =
        |rows: &Vec<Vec<i64>>| Tensor::from_shape(&[rows.len(), rows[0].len()], &rows.concat()).map(Into::into);
    let model = tract_onnx::onnx().model_for_path(export.join("model.onnx"))?.into_optimized()?.into_runnable()?;
    let Some(output) = model.run(inputs.iter().map(tensor).collect::<Result<_>>()?)?.pop() else { bail!("no output") };
    Ok(output.to_plain_array_view::<f32>()?.outer_iter().map(|row| row.iter().copied().collect()).collect())
}
