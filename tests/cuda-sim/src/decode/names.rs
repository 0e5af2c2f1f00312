//! Resolves operands: registers, literals, labels and the addresses of variables.

use std::collections::HashMap;

use super::{Decoder, Result};
use crate::exec::lanes::vector;
use crate::exec::program::{Reg, SHARED_SHIFT, SINK, Special};
use crate::ptx::{Operand, Space, Type, Variable};

#[derive(Clone, Copy)]
pub enum Symbol<'a> {
    Register(Reg),
    Variable(Space, u64),
    Label(usize),
    Targets(&'a [Operand<'a>]),
}

#[derive(Default)]
pub struct Scope<'a> {
    pub names: HashMap<&'a str, Symbol<'a>>,
    /// Numbered registers, which get a row only when they are used.
    pub ranges: Vec<(&'a str, u64, Type)>,
}

impl Scope<'_> {
    /// The type of a numbered register.
    fn numbered(&self, name: &str) -> Option<Type> {
        let number = |prefix| name.strip_prefix(prefix)?.parse::<u64>().ok();
        self.ranges.iter().find_map(|&(prefix, count, ty)| (number(prefix)? < count).then_some(ty))
    }
}

fn special(name: &str) -> Option<Special> {
    if let Some((name, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        return match name {
            "%tid" => Some(Special::Thread(axis)),
            "%ntid" => Some(Special::BlockSize(axis)),
            "%ctaid" => Some(Special::Block(axis)),
            "%nctaid" => Some(Special::GridSize(axis)),
            _ => None,
        };
    }
    Some(Special::Linear(match name {
        "%dynamic_smem_size" => return Some(Special::DynamicSharedBytes),
        "WARP_SZ" => |_| 32,
        "%laneid" => |thread| thread % 32,
        "%warpid" => |thread| thread / 32,
        "%lanemask_eq" => |thread| 1 << (thread % 32),
        "%lanemask_lt" => |thread| (1 << (thread % 32)) - 1,
        "%lanemask_le" => |thread| (2 << (thread % 32)) - 1,
        "%lanemask_ge" => |thread| u64::MAX << (thread % 32),
        "%lanemask_gt" => |thread| u64::MAX << (thread % 32 + 1),
        _ => return None,
    }))
}

impl<'a> Decoder<'a> {
    pub(super) fn symbol(&mut self, name: &'a str) -> Result<Symbol<'a>> {
        for depth in (0..self.scopes.len()).rev() {
            if let Some(&symbol) = self.scopes[depth].names.get(name) {
                return Ok(symbol);
            }
            if let Some(ty) = self.scopes[depth].numbered(name) {
                return Ok(self.declare(depth, name, ty));
            }
        }
        if let Some(&symbol) = self.placed.get(name) {
            Ok(symbol)
        } else if let Some(special) = special(name) {
            let register = self.new_register();
            self.kernel.specials.push((register, special));
            self.placed.insert(name, Symbol::Register(register));
            Ok(Symbol::Register(register))
        } else if let Some(&(address, _)) = self.globals.get(name) {
            Ok(Symbol::Variable(Space::Global, address))
        } else {
            let variable = self.source.variables.iter().find(|variable| variable.name == name);
            self.place(variable.ok_or_else(|| format!("unknown name `{name}`"))?)
        }
    }

    pub(super) fn declare(&mut self, depth: usize, name: &'a str, ty: Type) -> Symbol<'a> {
        let register = self.new_register();
        if ty == Type::Predicate {
            self.predicates.insert(register);
        }
        self.scopes[depth].names.insert(name, Symbol::Register(register));
        Symbol::Register(register)
    }

    /// Finds room for a variable. The parameters of calls live in local memory.
    pub(super) fn place(&mut self, variable: &Variable<'a>) -> Result<Symbol<'a>> {
        let kernel = &mut self.kernel;
        match variable.space {
            Space::Local | Space::Param => {
                let offset = kernel.local_bytes.next_multiple_of(variable.align);
                kernel.local_bytes = offset + variable.bytes;
                Ok(Symbol::Variable(Space::Local, offset as u64))
            }
            Space::Shared => Ok(*self.placed.entry(variable.name).or_insert_with(|| {
                let start = kernel.shared_bytes.next_multiple_of(variable.align);
                kernel.shared_bytes = start + variable.bytes;
                kernel.shared.push(start..kernel.shared_bytes);
                kernel.shared_granule = kernel.shared_granule.min(variable.align);
                Symbol::Variable(Space::Shared, (kernel.shared.len() as u64) << SHARED_SHIFT)
            })),
            Space::Global | Space::Generic => {
                Err(format!("`{}` must be declared at module scope", variable.name))
            }
        }
    }

    pub(super) fn constant(&mut self, value: u64) -> Reg {
        if let Some(&register) = self.constants.get(&value) {
            return register;
        }
        let register = self.new_register();
        self.constants.insert(value, register);
        self.kernel.constants.push((register, value));
        register
    }

    pub(super) fn named(&mut self, operand: &Operand<'a>) -> Result<Symbol<'a>> {
        match *operand {
            Operand::Name("_", 0) => Ok(Symbol::Register(SINK)),
            Operand::Name(name, 0) => self.symbol(name),
            _ => Err("expected a name".to_owned()),
        }
    }

    pub(super) fn register(&mut self, operand: &Operand<'a>) -> Result<Reg> {
        match self.named(operand)? {
            Symbol::Register(register) => Ok(register),
            _ => Err("expected a register".to_owned()),
        }
    }

    pub(super) fn label(&mut self, operand: &Operand<'a>) -> Result<usize> {
        match self.named(operand)? {
            Symbol::Label(label) => Ok(label),
            _ => Err("expected a label".to_owned()),
        }
    }

    /// The register that holds a source operand.
    pub(super) fn value(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Reg> {
        match *operand {
            Operand::Name(name, offset) => match self.symbol(name)? {
                Symbol::Register(register) if offset == 0 => Ok(register),
                Symbol::Variable(_, address) => Ok(self.constant(address.wrapping_add_signed(offset))),
                _ => Err(format!("`{name}` is not a value")),
            },
            Operand::Not(name) => {
                let predicate = self.register(&Operand::Name(name, 0))?;
                Ok(self.temporary(vector(|a: bool, _, _| !a), &[predicate]))
            }
            Operand::List(ref items) if items.len() == 1 => self.value(&items[0], ty),
            _ => Ok(self.constant(operand.literal(ty).ok_or("expected a value")?)),
        }
    }
}
