//! Ops that lay a tensor out on a grid or a diagonal, or repeat its cells.

use crate::ir::{EMPTY, Op, TensorType};
use crate::kernel::{Expr, View};
use crate::ops::rules::{broadcast, collapsed, padded, product, signed};
use crate::ops::traits::linear_if_zero;
use crate::ops::{Call, Form, Gradient, Infer, Lower, OpDef, OpResult, Slot};

pub(super) fn defs() -> Vec<OpDef> {
    vec![diag(), meshgrid(), broadcast_tensors(), repeat_interleave()]
}

/// The row and the column where the diagonal starts.
fn corner(cx: &Call) -> [i64; 2] {
    [cx.int("offset").saturating_neg().max(0), cx.int("offset").max(0)]
}

/// Makes a list from a matrix's diagonal, or a matrix that has a list there and `padding` elsewhere.
fn diagonal(cx: &mut Lower, [input, output]: [&str; 2], padding: f64) -> OpResult {
    let (x, [top, left]) = (cx.input(input)?, corner(cx));
    if x.len() == 0 {
        return cx.fill(output, padding);
    }
    if x.rank() == 2 {
        let (_, shape) = cx.output_type(output)?;
        let start = |axis: usize, cell: i64| (cell as usize).min(x.shape[axis] - 1) * x.strides[axis];
        let offset = x.offset + start(0, top) + start(1, left);
        cx.set(output, View { offset, shape, strides: vec![x.strides[0] + x.strides[1]], ..x });
        return Ok(());
    }
    let (list, place) = (cx.emit.reshape(&x, &[x.len()]), Expr::coordinate(0, 2) - top);
    let is_on_it = place.equals(Expr::coordinate(1, 2) - left);
    let element = Expr::lookup(&list, 0, place);
    cx.fill(output, is_on_it.select(&element, Expr::from(padding).to(element.ty())))
}

fn diag() -> OpDef {
    OpDef::new(
        "diag_v2",
        "A matrix's diagonal at `offset`; or a matrix with a list there, and `padding_value` elsewhere.",
    )
    .form(Form::Select)
    .linear(|cx| linear_if_zero(cx.float("padding_value")))
    .input("X")
    .output("Out")
    .attr("offset", 0)
    .attr("padding_value", 0.0f32)
    .constants(|cx| vec![cx.float("padding_value")])
    .shape_rule(|cx| {
        let (x, [top, left]) = (cx.input("X")?, corner(cx));
        let shape = match x.shape[..] {
            [..0] => vec![-1; 2],
            [] | [_] => vec![product(&x.shape)?.saturating_add(top + left); 2],
            [rows, columns] if rows < 0 || columns < 0 => vec![-1],
            [rows, columns] => vec![(rows - top).min(columns - left).max(0)],
            _ => return Err(format!("{} must be a list or a matrix; reshape it", cx.describe("X"))),
        };
        cx.set("Out", TensorType::new(x.dtype, shape));
        Ok(())
    })
    .lowering(|cx| diagonal(cx, ["X", "Out"], cx.float("padding_value")))
    .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| diagonal(cx, ["Out@GRAD", "X@GRAD"], 0.0)))
}

/// An op that gives each of a list of tensors one shape.
fn spreading(name: &str, summary: &str, shape: fn(&Infer) -> OpResult<Vec<i64>>) -> OpDef {
    OpDef::new(name, summary)
        .form(Form::Copy)
        .input(Slot::new("X").list())
        .output(Slot::new("Out").list())
        .shape_rule(move |cx| {
            let (inputs, shape) = (cx.inputs("X"), shape(cx)?);
            if cx.wants("Out") && inputs.len() != cx.op.outputs.get("Out").len() {
                return Err("`Out` needs a variable for each tensor in `X`".to_owned());
            }
            cx.set_all("Out", inputs.iter().map(|x| TensorType::new(x.dtype, shape.clone())));
            Ok(())
        })
}

fn meshgrid() -> OpDef {
    spreading("meshgrid", "Repeats each list along the axes of all the others.", |cx| {
        let size = |x: &&TensorType| {
            if x.shape.len() > 1 {
                Err(cx.about("X", "each must be a list; flatten it"))
            } else {
                product(&x.shape)
            }
        };
        cx.inputs("X").iter().map(size).collect()
    })
    .lowering(|cx| {
        let lists = cx.inputs("X");
        let shape = Vec::from_iter(lists.iter().map(View::len));
        let grid = |(axis, list): (usize, &View)| {
            cx.emit
                .reshape(list, &[vec![list.len()], vec![1; shape.len() - axis - 1]].concat())
                .broadcast(&shape)
        };
        let grids = Vec::from_iter(lists.iter().enumerate().map(grid));
        cx.set_all("Out", grids);
        Ok(())
    })
    .gradient(Gradient::recipe(&["Out"], &["X"], |cx| {
        let (lists, mut ops) = (cx.op.inputs.get("X"), Vec::new());
        let pairs = cx.of_outputs.get("Out").iter().zip(cx.of_inputs.get("X"));
        for (axis, (grad, target)) in pairs.enumerate().filter(|(_, (_, target))| *target != EMPTY) {
            let is_list = (cx.types)(&lists[axis]).is_none_or(|ty| !ty.shape.is_empty());
            let others =
                Vec::from_iter((0..lists.len() as i32).filter(|&other| other != axis as i32 || !is_list));
            let op = match (grad == EMPTY, others.is_empty()) {
                (true, _) => Op::new("fill_zeros_like").input("X", &lists[axis]),
                (_, true) => Op::new("assign").input("X", grad),
                _ => Op::new("reduce_sum").attr("dim", others).input("X", grad),
            };
            ops.push(op.output("Out", target));
        }
        Ok(ops)
    }))
}

fn broadcast_tensors() -> OpDef {
    spreading("broadcast_tensors", "Broadcasts tensors against each other.", |cx| {
        let shape = cx.inputs("X").iter().try_fold(Vec::new(), |shape, x| broadcast(&shape, &x.shape));
        shape.ok_or_else(|| cx.about("X", "the others do not broadcast; aligned sizes must be equal or 1"))
    })
    .lowering(|cx| {
        let (inputs, (_, shape)) = (cx.inputs("X"), cx.output_type("Out")?);
        cx.set_all("Out", inputs.iter().map(|x| x.broadcast(&shape)));
        Ok(())
    })
    .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| {
        let (inputs, grads) = (cx.inputs("X"), cx.inputs("Out@GRAD"));
        let fits = |(x, grad): (&View, &View)| {
            broadcast(&signed(&x.shape), &signed(&grad.shape)) == Some(signed(&grad.shape))
        };
        if inputs.len() != grads.len() || !inputs.iter().zip(&grads).all(fits) {
            return Err("`Out@GRAD` needs the gradient of every result".to_owned());
        }
        let sum = |(x, grad): (&View, &View)| {
            let (out, shape) = (cx.emit.alloc(x.dtype, &x.shape), padded(&x.shape, grad.rank(), 1));
            let axes = Vec::from_iter((0..grad.rank()).filter(|&axis| shape[axis] != grad.shape[axis]));
            cx.emit.run(&grad.shape, &axes, &[(&out, Expr::load(grad).sum())]);
            out
        };
        let sums = Vec::from_iter(inputs.iter().zip(&grads).map(sum));
        cx.set_all("X@GRAD", sums);
        Ok(())
    }))
}

fn repeat_interleave() -> OpDef {
    /// The shape of `x` with a new axis of the repeats after `dim`, and that axis.
    fn unfolded(cx: &Lower, x: &View) -> OpResult<(Vec<usize>, usize)> {
        let (mut shape, axis) = (x.shape.clone(), cx.axis("dim", x.rank())? + 1);
        shape.insert(axis, cx.int("Repeats") as usize);
        Ok((shape, axis))
    }
    OpDef::new("repeat_interleave", "Repeats each cell of `dim` `Repeats` times.")
        .linear_form(Form::Copy)
        .input("X")
        .output("Out")
        .attr("Repeats", 0)
        .attr("dim", 0)
        .shape_rule(|cx| {
            let (mut out, axis, repeats) =
                (cx.input("X")?.clone(), cx.axis_of("X", "dim")?, cx.int("Repeats"));
            let size = out.shape.get_mut(axis).filter(|_| repeats > 0);
            let size = size.ok_or_else(|| cx.about("X", "it needs an axis, and `Repeats` of 1 or more"))?;
            *size = product(&[*size, repeats])?;
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| {
            let x = cx.input("X")?;
            let (shape, axis) = unfolded(cx, &x)?;
            let repeated = cx.emit.reshape(&x, &collapsed(&shape, &[axis])).broadcast(&shape);
            cx.set_reshaped("Out", &repeated)
        })
        .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| {
            let ((shape, axis), grad) = (unfolded(cx, &cx.input("X")?)?, cx.input("Out@GRAD")?);
            let grad = cx.emit.reshape(&grad, &shape);
            cx.sum_into("X@GRAD", &collapsed(&shape, &[axis]), &grad, Expr::load(&grad))
        }))
}
