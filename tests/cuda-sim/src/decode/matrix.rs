//! Tensor-core instructions, and the asynchronous copies that feed them.

use super::{Decoder, Modifiers, Result, exactly, unsupported};
use crate::exec::lanes::vector;
use crate::exec::program::{AsyncCopy, Matrix, Mma, Op, Reg, SINK};
use crate::float::Format;
use crate::ptx::{Operand, Space, Type};

const WORD: Type = Type::Unsigned(32);
const F32: Type = Type::Float(Format::F32);

fn list<'a>(operand: &'a Operand<'a>, len: usize) -> Result<&'a [Operand<'a>]> {
    let items = if let Operand::List(items) = operand { items } else { std::slice::from_ref(operand) };
    if items.len() == len { Ok(items) } else { Err(format!("expected a list of {len} registers")) }
}

impl<'a> Decoder<'a> {
    fn needs_target(&self, sm: u32) -> Result {
        let target = self.source.target;
        if target >= sm { Ok(()) } else { Err(format!("it needs sm_{sm}, and the target is sm_{target}")) }
    }

    fn destination_list(&mut self, operand: &'a Operand<'a>, len: usize) -> Result<Vec<Reg>> {
        list(operand, len)?.iter().map(|item| self.register(item)).collect()
    }

    fn source_list(&mut self, operand: &'a Operand<'a>, len: usize, ty: Type) -> Result<Vec<Reg>> {
        list(operand, len)?.iter().map(|item| self.value(item, ty)).collect()
    }

    pub(super) fn mma(&mut self, modifiers: &mut Modifiers, operands: &'a [Operand<'a>]) -> Result {
        let layouts = [(); 2].map(|()| modifiers.one_of(&["row", "col"]));
        let depth = modifiers.choose(&[("m16n8k8", 1), ("m16n8k16", 2)]);
        let types = [modifiers.ty()?, modifiers.ty()?, modifiers.ty()?, modifiers.ty()?];
        let (Some(depth), [F32, Type::Float(format @ (Format::F16 | Format::Bf16)), second, F32]) =
            (depth, types)
        else {
            return unsupported();
        };
        let is_aligned = modifiers.has("sync") && modifiers.has("aligned");
        if !is_aligned || layouts != [Some("row"), Some("col")] || second != Type::Float(format) {
            return unsupported();
        }
        self.needs_target(if (depth, format) == (1, Format::F16) { 75 } else { 80 })?;
        let [d, a, b, c] = exactly(operands)?;
        let mma = Mma {
            format,
            a: self.source_list(a, 2 * depth, WORD)?,
            b: self.source_list(b, depth, WORD)?,
            c: self.source_list(c, 4, F32)?,
            d: self.destination_list(d, 4)?,
        };
        self.emit(Op::Matrix(Box::new(Matrix::Multiply(mma))), SINK, &[]);
        Ok(())
    }

    pub(super) fn load_matrix(&mut self, modifiers: &mut Modifiers, operands: &'a [Operand<'a>]) -> Result {
        let is_known = ["sync", "aligned", "m8n8", "b16"].iter().all(|word| modifiers.has(word));
        let count = modifiers.choose(&[("x1", 1), ("x2", 2), ("x4", 4)]);
        let (true, Some(count), Space::Shared) = (is_known, count, modifiers.space()) else {
            return unsupported();
        };
        self.needs_target(75)?;
        let [tiles, address] = exactly(operands)?;
        let tiles = self.destination_list(tiles, count)?;
        let (base, offset) = self.address(address, &mut Space::Shared, 16)?;
        let load = Matrix::Load { offset, tiles, transposes: modifiers.has("trans") };
        self.emit(Op::Matrix(Box::new(load)), SINK, &[base]);
        Ok(())
    }

    pub(super) fn async_copy(&mut self, modifiers: &mut Modifiers, operands: &'a [Operand<'a>]) -> Result {
        if !modifiers.has("async") {
            return unsupported();
        }
        self.needs_target(80)?;
        let action =
            match (modifiers.one_of(&["ca", "cg", "commit_group", "wait_group", "wait_all"]), operands) {
                (Some("commit_group"), []) => AsyncCopy::Commit,
                (Some("wait_group"), &[Operand::Integer(groups @ 0..)]) => {
                    AsyncCopy::Wait { spared_groups: groups as u32 }
                }
                (Some("wait_all"), []) => {
                    self.emit(Op::AsyncCopy(Box::new(AsyncCopy::Commit)), SINK, &[]);
                    AsyncCopy::Wait { spared_groups: 0 }
                }
                (Some("cg"), [_, _, Operand::Integer(16), ..])
                | (Some("ca"), [_, _, Operand::Integer(4 | 8 | 16), ..]) => {
                    return self.start_copy(modifiers, operands);
                }
                _ => return unsupported(),
            };
        self.emit(Op::AsyncCopy(Box::new(action)), SINK, &[]);
        Ok(())
    }

    fn start_copy(&mut self, modifiers: &mut Modifiers, operands: &'a [Operand<'a>]) -> Result {
        modifiers.one_of(&["L2::64B", "L2::128B", "L2::256B"]);
        let ([to, from, size @ Operand::Integer(len), rest @ ..], ..=4) = (operands, operands.len()) else {
            return unsupported();
        };
        if [modifiers.space(), modifiers.space()] != [Space::Shared, Space::Global] {
            return unsupported();
        }
        let len = *len as usize;
        let mut from_len = self.value(rest.first().unwrap_or(size), WORD)?;
        // A predicate in place of the src-size says to ignore the source.
        if matches!(rest, [Operand::Not(_)]) || self.predicates.contains(&from_len) {
            let size = vector(move |ignores: bool, _, _| if ignores { 0 } else { len as u32 });
            from_len = self.temporary(size, &[from_len]);
        }
        let (to, from) =
            (self.address(to, &mut Space::Shared, len)?, self.address(from, &mut Space::Global, len)?);
        let start = AsyncCopy::Start { offsets: [to.1, from.1], len };
        self.emit(Op::AsyncCopy(Box::new(start)), SINK, &[to.0, from.0, from_len]);
        Ok(())
    }
}
