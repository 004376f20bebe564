//! The type of each op's result. Back ends may assume all that is checked here.

use crate::Dtype::{Bool, Float, Int};
use crate::{Attention, Binary, Dim, Dtype, Layout, Literal, Op, Reduce, Type, Unary, shape};

/// The result's type, or nothing if the operands do not suit the op.
pub(crate) fn infer(op: &Op, operands: &[&Type]) -> Option<Type> {
    let (dtype, shape) = match (op, operands) {
        (Op::Input { ty, .. }, []) => (ty.dtype, ty.shape.clone()),
        (Op::Weight { shape, .. }, []) => (Float, fixed(shape)),
        (Op::Constant { values, shape }, []) => {
            let (dtype, count) = match values {
                Literal::Floats(values) => (Float, values.len()),
                Literal::Ints(values) => (Int, values.len()),
            };
            require(Dim::product(&fixed(shape)) == count.into())?;
            (dtype, fixed(shape))
        }
        (Op::Size(value), []) if value.is_defined() => (Int, vec![]),
        (Op::Range(length), []) => (Int, vec![*length]),

        (Op::Unary(kind), [x]) => {
            require(match kind {
                Unary::Not => x.dtype == Bool,
                Unary::Abs => x.dtype != Bool,
                _ => x.dtype == Float,
            })?;
            (x.dtype, x.shape.clone())
        }
        (Op::Binary(kind), [a, b]) => {
            require(a.dtype == b.dtype && (a.dtype == Bool) == matches!(kind, Binary::And | Binary::Or))?;
            require(*kind != Binary::Div || a.dtype == Float)?;
            (a.dtype, broadcast(&a.shape, &b.shape)?)
        }
        (Op::Compare(_), [a, b]) if all(operands, Int) => (Bool, broadcast(&a.shape, &b.shape)?),
        (Op::Select, [condition, a, b]) => {
            require(condition.dtype == Bool && a.dtype == b.dtype && a.dtype != Bool)?;
            (a.dtype, broadcast(&condition.shape, &broadcast(&a.shape, &b.shape)?)?)
        }
        (Op::Cast(dtype), [x]) => (*dtype, x.shape.clone()),

        (Op::Reshape(shape), [x]) => {
            let elements = Dim::product(shape);
            require(elements.is_defined() && elements == Dim::product(&x.shape))?;
            (x.dtype, shape.clone())
        }
        (Op::Permute(axes), [x]) => {
            require(axes.len() == x.shape.len() && (0..axes.len()).all(|axis| axes.contains(&axis)))?;
            (x.dtype, axes.iter().map(|&axis| x.shape[axis]).collect())
        }
        (Op::Narrow { axis, start, length }, [x]) => {
            require(may_be_length(*start) && may_be_length(*x.shape.get(*axis)? - *start - *length))?;
            (x.dtype, replace(&x.shape, *axis, &[*length])?)
        }
        (Op::Concat { axis }, [first, ..]) if all(operands, first.dtype) => {
            let mut length = Dim::from(0);
            for part in operands {
                require(replace(&part.shape, *axis, &[])? == replace(&first.shape, *axis, &[])?)?;
                length = length + part.shape[*axis];
            }
            (first.dtype, replace(&first.shape, *axis, &[length])?)
        }
        (Op::Expand(shape), [x]) if broadcast(&x.shape, shape)? == *shape => (x.dtype, shape.clone()),
        (Op::SplitHeads(heads), [x]) => {
            let [rows, tokens, width] = x.shape[..] else { return None };
            let size = width.fixed()?.checked_div(*heads)?;
            require(width == (size * heads).into())?;
            (x.dtype, shape![rows, *heads, tokens, size])
        }
        (Op::MergeHeads, [x]) => {
            let [rows, heads, tokens, size] = x.shape[..] else { return None };
            (x.dtype, vec![rows, tokens, heads * size])
        }

        (Op::Gather { axis }, [x, indices]) if indices.dtype == Int => {
            (x.dtype, replace(&x.shape, *axis, &indices.shape)?)
        }
        (Op::TakeAlong, [x, indices]) if indices.dtype == Int && indices.shape.len() == x.shape.len() => {
            let shape = replace(&x.shape, x.shape.len().checked_sub(1)?, &[*indices.shape.last()?])?;
            require(broadcast(&shape, &indices.shape)? == shape)?;
            (x.dtype, shape)
        }
        (Op::Pick, [x, index]) => {
            let [rows, _, width] = x.shape[..] else { return None };
            require(index.dtype == Int && (index.shape.is_empty() || index.shape == [rows]))?;
            (x.dtype, vec![rows, width])
        }
        (Op::Keep { .. }, [x, mask]) if x.dtype == Float && mask.dtype == Bool && x.shape.get(..2)? == mask.shape => {
            (Float, x.shape.clone())
        }
        (Op::NonZero(count), [mask]) if mask.dtype == Bool && mask.shape.len() == 1 => (Int, shape![*count]),
        (Op::TopK(count), [x]) if x.dtype == Float => {
            (Int, replace(&x.shape, x.shape.len().checked_sub(1)?, &[(*count).into()])?)
        }
        (Op::CumSum { axis }, [x]) if *axis < x.shape.len() && x.dtype != Bool => (x.dtype, x.shape.clone()),
        (Op::Reduce { kind, axis }, [x]) => {
            require(x.dtype == Float || (x.dtype == Int && *kind != Reduce::Mean))?;
            (x.dtype, replace(&x.shape, *axis, &[1.into()])?)
        }

        (Op::MatMul, [a, b]) if all(operands, Float) => {
            let ((a_batch, [rows, a_inner]), (b_batch, [b_inner, columns])) =
                (a.shape.split_last_chunk()?, b.shape.split_last_chunk()?);
            require(a_inner == b_inner)?;
            (Float, [broadcast(a_batch, b_batch)?, vec![*rows, *columns]].concat())
        }
        (Op::Linear(layout), [x, weight, bias @ ..]) if all(operands, Float) => {
            let ((Layout::OutputsFirst, &[outputs, inputs]) | (Layout::InputsFirst, &[inputs, outputs])) =
                (layout, &weight.shape[..])
            else {
                return None;
            };
            require(x.shape.len() > 1 && x.shape.last() == Some(&inputs))?;
            require(bias.len() < 2 && bias.iter().all(|bias| bias.shape == [outputs]))?;
            (Float, replace(&x.shape, x.shape.len() - 1, &[outputs])?)
        }
        (Op::LayerNorm { .. }, [x, _] | [x, _, _]) | (Op::RmsNorm { .. }, [x, _]) if all(operands, Float) => {
            let width = *x.shape.last()?;
            require(operands[1..].iter().all(|parameter| parameter.shape == [width]))?;
            (Float, x.shape.clone())
        }
        (Op::Rotary, [x, cos, sin]) if all(operands, Float) && cos.shape == sin.shape => {
            let (&[rows, _, tokens, size], &[angle_rows, angle_tokens, half]) = (&x.shape[..], &cos.shape[..]) else {
                return None;
            };
            require([rows, 1.into()].contains(&angle_rows) && angle_tokens == tokens && half * 2 == size)?;
            size.constant()?;
            (Float, x.shape.clone())
        }
        (Op::Attention(settings), [_, _, value, ..]) => {
            (Float, replace(&scores(settings, operands)?, 3, &[value.shape[3]])?)
        }
        (Op::AttentionByRows(settings), [kept, query, key, ..]) => {
            require(settings.masked && operands.get(4) == Some(kept) && query.shape.get(2) == key.shape.get(2))?;
            return infer(&Op::Attention(*settings), &operands[1..]);
        }
        (Op::AttentionWeights(settings), _) => (Float, scores(settings, operands)?),
        _ => return None,
    };
    shape.iter().all(|&dim| may_be_length(dim)).then_some(Type { dtype, shape })
}

/// The shape of an attention op's scores.
fn scores(settings: &Attention, operands: &[&Type]) -> Option<Vec<Dim>> {
    require(operands.len() == 3 + usize::from(settings.masked) + usize::from(settings.biased))?;
    require(all(&operands[..3], Float))?;
    let (&[rows, heads, queries, size], &[key_rows, key_heads, keys, key_size], [value @ .., _]) =
        (&operands[0].shape[..], &operands[1].shape[..], &operands[2].shape[..])
    else {
        return None;
    };
    require(rows == key_rows && size == key_size && value == [rows, key_heads, keys])?;
    require(heads.constant()?.checked_rem(key_heads.constant()?)? == 0)?;
    let scores = vec![rows, heads, queries, keys];
    let (mask, bias) = settings.extras(operands);
    require(mask.is_none_or(|mask| mask.dtype == Bool && mask.shape == [rows, keys]))?;
    if let Some(bias) = bias {
        require(bias.dtype == Float && bias.shape.len() == 4 && broadcast(&bias.shape, &scores)? == scores)?;
    }
    Some(scores)
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Option<Vec<Dim>> {
    let one = Dim::from(1);
    let from_end = |shape: &[Dim], axis| shape.iter().rev().nth(axis).copied().unwrap_or(one);
    let mut shape = Vec::new();
    for axis in (0..a.len().max(b.len())).rev() {
        let (a, b) = (from_end(a, axis), from_end(b, axis));
        require(a == b || a == one || b == one)?;
        shape.push(if a == one { b } else { a });
    }
    Some(shape)
}

/// `shape` with `dims` in the place of one axis.
fn replace(shape: &[Dim], axis: usize, dims: &[Dim]) -> Option<Vec<Dim>> {
    Some([shape.get(..axis)?, dims, shape.get(axis + 1..)?].concat())
}

fn fixed(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&length| length.into()).collect()
}

fn may_be_length(dim: Dim) -> bool {
    dim.is_defined() && dim.constant().is_none_or(|length| length >= 0)
}

fn all(operands: &[&Type], dtype: Dtype) -> bool {
    operands.iter().all(|operand| operand.dtype == dtype)
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}
