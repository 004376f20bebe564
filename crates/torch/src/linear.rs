//! Linear layers, which are most of a model's work.

use std::cell::Cell;

use lockstep_graph::Layout;
use lockstep_interface::Arithmetic;
use tch::{Kind, TchError, Tensor};

use crate::Result;
use crate::weights::WeightBytes;

/// A matrix with more elements, such as a vocabulary's, is widened and multiplied in bands, which bounds the copies.
const BAND: i64 = 1 << 22;

thread_local! {
    static ONEDNN_FAILURE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Why a product fell back from oneDNN, if one did since this was last asked.
pub fn take_onednn_failure() -> Option<String> {
    ONEDNN_FAILURE.take()
}

/// One product for the vectors of all `batches`, so that the matrix is read once. Each result is `[vectors, outputs]`.
pub fn of_batches(
    batches: &[Tensor],
    weight: &WeightBytes,
    bias: Option<&WeightBytes>,
    layout: Layout,
    arithmetic: Arithmetic,
) -> Result<Vec<Tensor>> {
    let flat = batches.iter().map(|x| x.f_flatten(0, -2)).collect::<std::result::Result<Vec<_>, _>>()?;
    let x = if let [only] = &flat[..] { only.shallow_clone() } else { Tensor::f_cat(&flat, 0)? };
    let (kind, (vectors, inputs)) = (x.f_kind()?, x.size2()?);
    let bias = bias.map(|bias| bias.floats(kind)).transpose()?;
    let rows = (BAND / inputs).max(1);
    let y = match weight.shape[..] {
        [outputs, _] if layout == Layout::OutputsFirst && outputs > rows => {
            let y = Tensor::f_empty([vectors, outputs], (kind, x.device()))?;
            for (first, band) in (0..).step_by(rows as usize).zip(weight.bands(rows)?) {
                let bias = bias.as_ref().map(|bias| bias.f_narrow(0, first, band.shape[0])).transpose()?;
                let part = stored_product(&x, &band, bias.as_ref(), layout, arithmetic)?;
                y.f_narrow(1, first, band.shape[0])?.f_copy_(&part)?;
            }
            y
        }
        _ => stored_product(&x, weight, bias.as_ref(), layout, arithmetic)?,
    };
    Ok(y.f_split_with_sizes(flat.iter().map(|x| x.size()[0]).collect::<Vec<_>>(), 0)?)
}

fn stored_product(
    x: &Tensor,
    weight: &WeightBytes,
    bias: Option<&Tensor>,
    layout: Layout,
    arithmetic: Arithmetic,
) -> Result<Tensor> {
    if arithmetic.is_fast()
        && let Ok(y) = on_onednn(x, &weight.floats_for_onednn()?, bias, layout)
    {
        return Ok(y);
    }
    Ok(product(x, &weight.floats(x.f_kind()?)?, bias, layout, arithmetic)?)
}

pub fn product(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    layout: Layout,
    arithmetic: Arithmetic,
) -> std::result::Result<Tensor, TchError> {
    // Over twice as fast on AMD's processors. Not every libtorch is built with it.
    if arithmetic.is_fast() {
        match on_onednn(x, weight, bias, layout) {
            Ok(y) => return Ok(y),
            Err(cause) => ONEDNN_FAILURE.set(Some(cause.to_string())),
        }
    }
    x.f_linear(&if layout == Layout::InputsFirst { weight.f_tr()? } else { weight.shallow_clone() }, bias)
}

fn on_onednn(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    layout: Layout,
) -> std::result::Result<Tensor, TchError> {
    let x = x.f_contiguous()?.f_to_mkldnn(Kind::Float)?;
    if layout == Layout::OutputsFirst {
        return x.f_mkldnn_linear(weight, bias)?.f_to_dense(Kind::Float, false);
    }
    // The forward kernel would need a transposed copy. The one for an input's gradient takes the matrix as it is.
    let mut shape = x.size();
    shape.pop();
    shape.push(weight.size2()?.1);
    let mut y = Tensor::f_mkldnn_linear_backward_input(shape, &x, weight)?.f_to_dense(Kind::Float, false)?;
    match bias {
        Some(bias) => y.f_add_(bias),
        None => Ok(y),
    }
}
