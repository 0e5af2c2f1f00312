//! `If`. A condition that folds leaves only its branch; any other gives two `conditional_block`s, as in Paddle.

use super::bodies::{Stop, body_of, known_truth};
use super::{Walk, computed};
use crate::formats::import::Outcome;
use crate::formats::import::size::listed;
use crate::formats::import::value::{Contents, Value};
use crate::formats::onnx::import::nodes::{Item, Node};
use crate::formats::onnx::import::order;
use crate::ir::{Block, DType, Op};

impl<'a> Walk<'a> {
    pub(super) fn branch(&mut self, node: &Node<'a>) -> Result<Vec<Item>, Stop> {
        let (yes, no) = (body_of(node, "then_branch")?, body_of(node, "else_branch")?);
        let condition = node.input(0)?;
        if let Some(holds) = known_truth(condition)? {
            return self.body(node, if holds { yes } else { no }, Vec::new());
        }
        self.place_sizes(node);
        let start = self.graph.program.main.ops.len();
        let mut side = |body| {
            let ones = self.graph.batch_ones.clone();
            let results = self.body(node, body, Vec::new());
            self.graph.batch_ones = ones;
            (results, self.graph.program.main.ops.len())
        };
        let ((yes, middle), (no, _)) = (side(yes), side(no));
        let (yes, no) = match (yes, no) {
            (Ok(yes), Ok(no)) => (yes, no),
            (Err(stop @ Stop::Refused(_)), _) | (_, Err(stop @ Stop::Refused(_))) => return Err(stop),
            (yes, no) => {
                let reads = |side: Result<Vec<Item>, Stop>| {
                    side.map_or_else(Stop::reads, |it| self.variables_of(&it))
                };
                return Err(Stop::Partly { reads: [yes, no].map(reads).concat(), reason: String::new() });
            }
        };
        let pairs = match pair_up(&yes, &no) {
            Ok(pairs) if !self.guesses.contains_key(node.proto.input[0].as_str()) => pairs,
            unmerged => {
                let reads = [yes.as_slice(), &no].map(|items| self.variables_of(items)).concat();
                return Err(Stop::Partly { reads, reason: unmerged.err().unwrap_or_default() });
            }
        };
        let ops = &mut self.graph.program.main.ops;
        let (second, first) = (ops.split_off(middle), ops.split_off(start));
        let mut merged = self.merge(node, [first, second], &pairs)?.into_iter();
        let like = |item: &Item| match item {
            Item::Tensor(_) => merged.next().map(Item::Tensor),
            Item::Sequence(tensors) => Some(Item::Sequence(merged.by_ref().take(tensors.len()).collect())),
        };
        Ok(yes.iter().filter_map(like).collect())
    }

    /// Sizes that depend on the batch get their variables when they are first read, which must not be in a branch.
    fn place_sizes(&mut self, node: &Node<'a>) {
        for name in order::captured(node.proto) {
            let tensors =
                self.values.get(name).into_iter().chain(self.sequences.get(name).into_iter().flatten());
            for sizes in tensors.filter(|tensor| matches!(tensor.contents, Contents::Sizes(_))) {
                // If that fails, so does the node that reads them.
                self.graph.place(sizes).ok();
            }
        }
        self.graph.commit(Some(node.proto.name()));
    }

    /// Puts each side's ops in its block, and selects each result.
    fn merge(&mut self, node: &Node, mut sides: [Vec<Op>; 2], pairs: &[[&Value; 2]]) -> Outcome<Vec<Value>> {
        let label = Some(node.proto.name());
        let mut choices = vec![Vec::new(); pairs.len()];
        for (side, ops) in sides.iter_mut().enumerate() {
            let (start, ones) = (self.graph.program.main.ops.len(), self.graph.batch_ones.clone());
            for (pair, choices) in pairs.iter().zip(&mut choices).filter(|(pair, _)| !are_equal(pair)) {
                let result = Value { name: self.graph.fresh("result"), ..pair[side].clone() };
                let result = if result.is_known() { &result } else { pair[side] };
                choices.push(self.graph.emit(Op::new("assign"), &[("X", result)])?.name);
            }
            self.graph.commit(label);
            self.graph.batch_ones = ones;
            ops.extend(self.graph.program.main.ops.split_off(start));
            // A constant has one variable for all its readers.
            let is_constant = |op: &mut Op| op.inputs.names().next().is_none();
            self.graph.program.main.ops.extend(ops.extract_if(.., is_constant));
        }
        let holds = self.graph.reshape(node.input(0)?, &[])?;
        for (side, ops) in sides.into_iter().enumerate() {
            let condition =
                if side == 0 { holds.clone() } else { self.graph.unary("logical_not", &holds)? };
            let mut op =
                Op::new("conditional_block").input("Cond", condition.name).attr("is_scalar_condition", true);
            op.outputs.set("Out", choices.iter().filter_map(|choices| choices.get(side)));
            op.blocks.push(Block::default());
            op.blocks[0].ops = ops;
            self.graph.push(op, &[]);
        }
        let mask = self.graph.cast(&holds, DType::Int32)?;
        let select = |(pair, choices): (&[&Value; 2], Vec<String>)| {
            let [yes, no] = &choices[..] else { return pair[0].clone() };
            let result = computed(&self.graph.fresh("chosen"), pair[0].dtype, pair[0].shape.clone());
            let op = Op::new("select_input").input("X", no).input("X", yes).input("Mask", &mask.name);
            self.graph.push(op.output("Out", &result.name), std::slice::from_ref(&result));
            result
        };
        Ok(pairs.iter().zip(choices).map(select).collect())
    }
}

/// The tensors that stand for each other in the results of two branches.
fn pair_up<'v>(yes: &'v [Item], no: &'v [Item]) -> Outcome<Vec<[&'v Value; 2]>> {
    const LIMIT: &str = "halfpass runs a branch on a value only if both sides give the same types";
    let is_alike = |(yes, no): (&Item, &Item)| {
        std::mem::discriminant(yes) == std::mem::discriminant(no) && yes.tensors().len() == no.tensors().len()
    };
    if yes.len() != no.len() || !yes.iter().zip(no).all(is_alike) {
        return Err(format!("{LIMIT}, and these give different numbers of tensors"));
    }
    let pair = |(yes, no): (&'v Value, &'v Value)| match (yes.dtype, &yes.shape) == (no.dtype, &no.shape) {
        true => Ok([yes, no]),
        false => Err(format!(
            "{LIMIT}, not {}{} and {}{}",
            yes.dtype,
            listed(&yes.shape),
            no.dtype,
            listed(&no.shape)
        )),
    };
    yes.iter().flat_map(Item::tensors).zip(no.iter().flat_map(Item::tensors)).map(pair).collect()
}

/// Whether both sides give the same known value, which later nodes can then fold.
fn are_equal([yes, no]: &[&Value; 2]) -> bool {
    match (&yes.contents, &no.contents) {
        (Contents::Constant(yes), Contents::Constant(no)) => yes.bytes() == no.bytes(),
        (Contents::Sizes(yes), Contents::Sizes(no)) => yes == no,
        _ => false,
    }
}
