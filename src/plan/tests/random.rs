//! Random programs give the same bits whatever the options.

use indexmap::IndexMap;

use super::{Case, binary, conditional, cpu, reference, unary};

use crate::ir::{DType, Op, Role, Tensor, TensorType};
use crate::kernel::scalar::derive_key;
use crate::ops::{self, Call, Infer};

#[test]
fn options_change_no_bit_on_the_reference_device() {
    for seed in 0..300 {
        Generator::case(seed, [2, 3, 4]).expect_same_bits(reference, 2, &format!("seed {seed}"));
    }
}

#[test]
fn options_change_no_bit_on_the_cpu() {
    for seed in 0..160 {
        let sizes = [[2, 3, 4], [5, 7, 33], [3, 40, 16], [1, 2, 1100]][seed as usize % 4];
        Generator::case(seed, sizes).expect_same_bits(cpu, 2, &format!("seed {seed}"));
    }
}

/// Proposes ops blindly, and keeps those that their shape rules accept.
struct Generator {
    key: u64,
    case: Case,
    /// The variables that have values.
    types: IndexMap<String, TensorType>,
    names: usize,
    role: Role,
}

impl Generator {
    fn case(seed: u64, [a, b, c]: [usize; 3]) -> Case {
        let mut this =
            Self { key: seed, case: Case::default(), types: IndexMap::new(), names: 0, role: Role::Forward };
        let half = this.pick(&[DType::Fp16, DType::Bf16, DType::Fp32]);
        let shapes: [&[usize]; 7] = [&[c], &[b, 1], &[1], &[c, 4], &[a * b, c], &[a, b, c], &[a, b, c]];
        for (index, shape) in shapes.into_iter().cycle().take(14).enumerate() {
            let dtype = if index < shapes.len() { half } else { DType::Fp32 };
            let values =
                Vec::from_iter((0..shape.iter().product()).map(|_| this.below(4001) as f64 / 1000.0 - 2.0));
            let (name, value) = (format!("v{index}"), super::tensor(dtype, shape, &values));
            this.types.insert(name.clone(), value.ty());
            if this.below(3) == 0 { this.case.data(&name, value) } else { this.case.state(&name, value) }
        }
        for name in ["first", "second"] {
            let value = super::tensor(DType::Bool, &[1], &[this.below(3) as f64]);
            this.case.data(name, value);
        }
        this.case.data("rows", Tensor::from_i64(&[3], &[1, 0, 1]).unwrap());
        this.case.data(
            "labels",
            Tensor::from_i64(&[a * b, 1], &Vec::from_iter((0..a * b).map(|row| row as i64 % 2))).unwrap(),
        );
        let mut ops = this.ops(18, 0);
        this.role = Role::Optimize;
        ops.extend(this.ops(10, 0));
        this.case.program.main.ops = ops;
        this.case.fetch = (0..3).map(|_| this.variable()).collect();
        this.case
    }

    fn below(&mut self, limit: usize) -> usize {
        self.key = derive_key(self.key, 0);
        (self.key % limit as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Often a recent one, so that chains form.
    fn variable(&mut self) -> String {
        let among = self.pick(&[1, 3, self.types.len()]);
        let index = self.types.len() - 1 - self.below(among);
        self.types.keys()[index].clone()
    }

    fn ops(&mut self, count: usize, depth: usize) -> Vec<Op> {
        let mut ops = Vec::new();
        while ops.len() < count {
            if depth < 2 && self.below(14) == 0 {
                let (outside, condition) = (self.types.clone(), self.pick(&["first", "second"]));
                ops.push(conditional(condition, self.ops(6, depth + 1)).with_role(self.role));
                self.types.retain(|name, _| outside.contains_key(name));
            } else {
                let op = self.propose().with_role(self.role);
                ops.extend(self.accept(op));
            }
        }
        ops
    }

    fn propose(&mut self) -> Op {
        let (x, y, out) = (self.variable(), self.variable(), "");
        let shape = self.types[&x].shape.clone();
        let axis = self.below(shape.len().max(1)) as i32;
        let size = shape.get(axis as usize).copied().unwrap_or(1) as i32;
        match self.below(22) {
            0..=1 => unary(self.pick(&["relu", "tanh", "square", "assign", "sigmoid"]), &x, out),
            2..=3 => unary("cast", &x, out).attr(
                "out_dtype",
                self.pick(&[DType::Fp16, DType::Bf16, DType::Fp32, DType::Fp32, DType::Fp64]),
            ),
            4 => unary("scale", &x, out)
                .attr("scale", self.pick(&[1.0f32, 0.5, -1.3]))
                .attr("bias", self.pick(&[0.0f32, 0.1])),
            5..=10 => binary(
                self.pick(&[
                    "elementwise_add",
                    "elementwise_sub",
                    "elementwise_mul",
                    "elementwise_max",
                    "elementwise_div",
                ]),
                &x,
                &y,
                out,
            ),
            11..=12 => unary(self.pick(&["reduce_sum", "reduce_mean", "reduce_max"]), &x, out)
                .attr("dim", vec![axis])
                .attr("keep_dim", self.below(2) == 0)
                .attr("reduce_all", self.below(4) == 0),
            13 => unary("softmax", &x, out).attr("axis", axis),
            14 => {
                let mut order = Vec::from_iter(0..shape.len() as i32);
                order.rotate_left(axis as usize);
                unary("transpose2", &x, out).attr("axis", order)
            }
            15 => unary("reshape2", &x, out)
                .attr("shape", if self.below(2) == 0 { vec![-1, size] } else { vec![size, -1] }),
            16 => Op::new("slice")
                .input("Input", x)
                .output("Out", out)
                .attr("axes", vec![axis])
                .attr("starts", vec![size / 2])
                .attr("ends", vec![size]),
            17 => unary("concat", &x, out).input("X", y).attr("axis", axis),
            18 => binary("matmul_v2", &x, &y, out).attr("trans_y", self.below(2) == 0),
            19 => match self.below(3) {
                0 => unary("dropout", &x, out).attr("dropout_prob", 0.3f32),
                1 => Op::new("fill_constant")
                    .output("Out", out)
                    .attr("shape", shape)
                    .attr("value", self.pick(&[1.0f32, 2.0, 0.3]))
                    .attr("dtype", self.types[&x].dtype),
                _ => Op::new("layer_norm").input("X", x).output("Y", out).attr("begin_norm_axis", axis),
            },
            20 if size > 1 => unary("gather", &x, out).input("Index", "rows").attr("axis", axis),
            _ if shape.last().is_some_and(|&classes| classes > 1) => Op::new("softmax_with_cross_entropy")
                .input("Logits", x)
                .input("Label", "labels")
                .output("Softmax", "unread")
                .output("Loss", out),
            _ => unary("assign", &x, out),
        }
    }

    /// Names the op's output: anew, or after a variable of its type, which it then overwrites.
    fn accept(&mut self, mut op: Op) -> Option<Op> {
        let data = self.case.feed_types();
        let lookup = |name: &str| self.types.get(name).or_else(|| data.get(name));
        let call = Call { op: &op, def: ops::find(&op.kind).unwrap_or_else(|| panic!("no {}", op.kind)) };
        let (_, ty) = Infer::new(call, &lookup).run().ok()?.into_iter().find(|(name, _)| name.is_empty())?;
        if ty.elements_given(1) > 20_000 {
            return None;
        }
        let alike = self.types.iter().filter(|(name, other)| **other == ty && !data.contains_key(*name));
        let alike: Vec<String> = alike.map(|(name, _)| name.clone()).collect();
        self.names += 1;
        let name = alike.get(self.below(2 * alike.len() + 1)).cloned().unwrap_or(format!("t{}", self.names));
        op.outputs.rename("", &name);
        if op.kind == "softmax_with_cross_entropy" {
            op.outputs.rename("unread", &format!("softmax{}", self.names));
        }
        self.types.shift_remove(&name);
        self.types.insert(name, ty);
        Some(op)
    }
}
