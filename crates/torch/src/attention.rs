//! Attention on libtorch's fused kernel, with a mask that is built differently from the export's.

use lockstep_graph::Attention;
use tch::{Device, Kind, TchError, Tensor};

type Result<T> = std::result::Result<T, TchError>;

pub fn attend(settings: &Attention, x: &[&Tensor]) -> Result<Tensor> {
    let visible = visible(settings, x)?;
    // A float mask must be of the queries' kind: with another, the kernel silently gives garbage.
    let mask = match settings.extras(x).1 {
        Some(bias) => bias.f_masked_fill(&visible.f_logical_not()?, f64::NEG_INFINITY)?,
        None => visible.shallow_clone(),
    };
    let context =
        Tensor::f_scaled_dot_product_attention(x[0], x[1], x[2], Some(&mask), 0.0, false, settings.scale.0, true)?;
    zero_fully_masked(&context, &visible)
}

pub fn probabilities(settings: &Attention, x: &[&Tensor]) -> Result<Tensor> {
    let keys = x[1].f_repeat_interleave_self_int(x[0].size4()?.1 / x[1].size4()?.1, 1, None)?;
    let mut scores = x[0].f_matmul(&keys.f_transpose(2, 3)?)?.f_mul_scalar(settings.scale.0)?;
    if let Some(bias) = settings.extras(x).1 {
        scores = scores.f_add(bias)?;
    }
    let visible = visible(settings, x)?;
    zero_fully_masked(
        &scores.f_masked_fill(&visible.f_logical_not()?, f64::NEG_INFINITY)?.f_softmax(-1, None)?,
        &visible,
    )
}

/// `[rows or 1, 1, queries, keys]`
fn visible(settings: &Attention, x: &[&Tensor]) -> Result<Tensor> {
    let (queries, keys) = (x[0].size4()?.2, x[1].size4()?.2);
    let (all, own) = (Tensor::f_ones([1, 1, queries, keys], (Kind::Bool, Device::Cpu))?, keys - queries);
    let band = |reach: i64| all.f_tril(own + reach)?.f_triu(own - reach);
    let mut visible = settings.window.map_or_else(|| Ok(all.shallow_clone()), |window| band(window as i64))?;
    if settings.causal {
        visible = visible.f_tril(own)?;
    }
    if let Some(mask) = settings.extras(x).0 {
        visible = visible.f_logical_and(&mask.f_reshape([-1, 1, 1, keys])?)?;
    }
    if settings.sees_self { visible.f_logical_or(&band(0)?) } else { Ok(visible) }
}

fn zero_fully_masked(x: &Tensor, visible: &Tensor) -> Result<Tensor> {
    x.f_masked_fill(&visible.f_any_dim(-1, true)?.f_logical_not()?, 0.0)
}
