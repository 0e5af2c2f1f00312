//! How the update's fp32 results go back into half state: weights, and moments if they are half too.

use super::Rounding;
use crate::ir::{Block, DType, Role, VarKind};
use crate::passes::edit::{Editor, binary, cast, unary};

/// Makes the ops that store each result.
pub(super) struct Storer<'a, 'p> {
    pub editor: &'a mut Editor<'p>,
    /// How many tensors are rounded stochastically so far.
    pub streams: i32,
    /// Each weight with the state that keeps what its roundings have lost.
    pub compensations: Vec<(String, String)>,
}

impl Storer<'_, '_> {
    /// The ops, with the temporaries that only they use.
    pub fn ops(&mut self, wide: &str, half: &str, rounding: Rounding) -> Block {
        let (start, dtype) = (self.editor.program.main.ops.len(), self.editor.ty(half).dtype);
        self.editor.role = Role::Optimize;
        match rounding {
            Rounding::Nearest => self.editor.push(cast(wide, DType::Fp32, half, dtype)),
            Rounding::Stochastic => {
                let op =
                    unary("stochastic_round", wide).attr("out_dtype", dtype).attr("stream", self.streams);
                self.editor.push(op.output("Out", half));
                self.streams += 1;
            }
            Rounding::Kahan => self.kahan(wide, half),
        }
        let (main, mut block) = (&self.editor.program.main, Block::default());
        let written =
            main.ops[start..].iter().flat_map(|op| op.outputs.names()).filter_map(|name| main.var(name));
        written.filter(|var| var.kind == VarKind::Temp).for_each(|var| block.declare(var.clone()));
        block.ops = self.editor.program.main.ops.split_off(start);
        block
    }

    /// `c += update; old = w; w += c; c += old - w`. The compensation `c` is bf16, since it is too small for fp16.
    fn kahan(&mut self, updated: &str, weight: &str) {
        let editor = &mut *self.editor;
        let (half, ty) = (editor.ty(weight).dtype, editor.ty(weight).with_dtype(DType::Bf16));
        let compensation = editor.state(&format!("{weight}.compensation"), ty, 0.0);
        let combine = |editor: &mut Editor, kind: &str, stem: &str, [x, y]: [&str; 2]| {
            let [x, y] = [x, y].map(|name| editor.converted(name, DType::Fp32));
            editor.apply(&format!("{weight}.{stem}"), binary(kind, &x, &y))
        };
        let old = editor.converted(weight, DType::Fp32);
        let update = combine(editor, "elementwise_sub", "update", [updated, &old]);
        let owed = combine(editor, "elementwise_add", "owed", [&compensation, &update]);
        let owed = editor.converted(&owed, DType::Bf16);
        let new = combine(editor, "elementwise_add", "new", [&old, &owed]);
        let new = editor.converted(&new, half);
        let paid = combine(editor, "elementwise_sub", "paid", [&new, &old]);
        let paid = editor.converted(&paid, half);
        let left = combine(editor, "elementwise_sub", "left", [&owed, &paid]);
        editor.copy(&left, &compensation);
        editor.copy(&new, weight);
        self.compensations.push((weight.to_owned(), compensation));
    }
}
