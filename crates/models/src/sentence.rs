//! The modules that sentence-transformers puts after a trunk.

use lockstep_checkpoint::Module;
use lockstep_error::Error;
use lockstep_graph::{Dtype, Reduce, Tensor};
use serde_json::Value;

use crate::activation::Activation;
use crate::heads;
use crate::scope::Scope;

/// Each mode's name, and its switch in the older spelling. Several are joined in this order.
const MODES: [(&str, &str); 6] = [
    ("cls", "pooling_mode_cls_token"),
    ("max", "pooling_mode_max_tokens"),
    ("mean", "pooling_mode_mean_tokens"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    ("weightedmean", "pooling_mode_weightedmean_tokens"),
    ("lasttoken", "pooling_mode_lasttoken"),
];

pub fn embed<'g>(w: &Scope<'g>, hidden: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
    chain(w, hidden, real).unwrap_or_else(|problem| {
        let hint = "pass --task feature-extraction to export the trunk alone";
        w.config().fail(Error::input(problem).within("modules.json").with_hint(hint));
        hidden.pick(0)
    })
}

fn chain<'g>(w: &Scope<'g>, hidden: Tensor<'g>, real: Tensor<'g>) -> Result<Tensor<'g>, String> {
    let [trunk, pooling, rest @ ..] = &w.cx.description.modules[..] else {
        return Err("sentence-embedding needs a sentence-transformers folder with a pooling module".into());
    };
    let unknown = |module: &Module| format!("the module {} is not implemented in this place", module.kind);
    if let Some((module, _)) =
        [(trunk, "Transformer"), (pooling, "Pooling")].iter().find(|(module, kind)| module.kind != *kind)
    {
        return Err(unknown(module));
    }
    let mut x = pool(pooling, hidden, real)?.named(&pooling.path);
    for module in rest {
        let mut routes =
            ["module_input_name", "module_output_name"].into_iter().filter_map(|key| module.config.get(key));
        if let Some(name) = routes.find(|name| !name.is_null() && *name != "sentence_embedding") {
            return Err(format!("{} works on {name}, which is not implemented", module.path));
        }
        x = match module.kind.as_str() {
            "Dense" => dense(w, module, x)?,
            "Normalize" => x / (x * x).reduce(Reduce::Sum, 1).sqrt().max(1e-12),
            "Dropout" => x,
            _ => return Err(unknown(module)),
        }
        .named(&module.path);
    }
    Ok(x)
}

fn pool<'g>(module: &Module, x: Tensor<'g>, real: Tensor<'g>) -> Result<Tensor<'g>, String> {
    let config = &module.config;
    if config.is_empty() {
        return Err(format!("{}/config.json is missing", module.path));
    }
    if config.get("include_prompt") == Some(&false.into()) {
        return Err("include_prompt = false is not implemented, since a graph cannot tell where a prompt ends".into());
    }
    let mut modes: Vec<&str> = match config.get("pooling_mode") {
        Some(Value::String(mode)) => vec![mode],
        Some(Value::Array(modes)) => modes.iter().map(|mode| mode.as_str().unwrap_or_default()).collect(),
        _ => MODES.iter().filter(|(_, key)| config.get(*key) == Some(&true.into())).map(|(mode, _)| *mode).collect(),
    };
    if modes.is_empty() {
        modes.push("mean");
    }
    let g = x.builder();
    let part = |mode: &&str| match *mode {
        "cls" => Ok(x.pick(heads::first(real))),
        "lasttoken" => Ok(x.pick(heads::last(real))),
        // Far below any real value, yet its square is finite, so that an empty row can be normalised.
        "max" => Ok(x.keep(real, -1e9).reduce(Reduce::Max, 1).squeeze(1)),
        "mean" => Ok(heads::mean(x, real)),
        "mean_sqrt_len_tokens" => {
            let (sum, count) = heads::weighted_sum(x, real, None);
            Ok(sum / count.sqrt())
        }
        "weightedmean" => {
            let ranks = g.range(x.dim(1)).unsqueeze(0) + 1 - heads::first(real).unsqueeze(1);
            let (sum, total) = heads::weighted_sum(x, real, Some(ranks.cast(Dtype::Float)));
            Ok(sum / total)
        }
        other => Err(format!("the pooling mode {other:?} is not implemented")),
    };
    Ok(g.concat(&modes.iter().map(part).collect::<Result<Vec<_>, _>>()?, 1))
}

fn dense<'g>(w: &Scope<'g>, module: &Module, x: Tensor<'g>) -> Result<Tensor<'g>, String> {
    let w = Scope::new(w.cx, w.g, &format!("{}/", module.path), &module.path);
    let setting = |key| module.config.get(key).unwrap_or(&Value::Null);
    let class = setting("activation_function").as_str().unwrap_or("torch.nn.Tanh");
    let name = class.rsplit('.').next().filter(|_| class.starts_with("torch.")).unwrap_or(class).to_lowercase();
    let activation: Activation = name.parse().map_err(|_| format!("the activation {class} is not implemented"))?;
    let y = activation.of(w.project("linear", x, setting("bias") != false));
    Ok(match setting("use_residual") == true {
        true if y.width() == x.width() => y + x,
        true => y + w.linear_with("residual", x, y.width(), false),
        false => y,
    })
}
