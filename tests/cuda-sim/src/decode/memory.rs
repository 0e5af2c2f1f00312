//! Moves, loads, stores, atomics and address conversions.

use super::control::reduction;
use super::names::Symbol;
use super::{Decoder, Modifiers, Result, exactly, unsupported};
use crate::exec::lanes::{scalar, vector};
use crate::exec::program::{Access, AccessKind, Op, Reg, SINK, ZERO, window};
use crate::memory::FIRST_ADDRESS;
use crate::ptx::{Operand, Space, Type};

impl<'a> Decoder<'a> {
    pub(super) fn mov(&mut self, modifiers: &mut Modifiers, operands: &'a [Operand<'a>]) -> Result {
        let ty = modifiers.ty()?;
        match exactly(operands)? {
            [Operand::List(parts), whole] if matches!(parts.len(), 1 | 2 | 4) => {
                let whole = self.value(whole, ty)?;
                let width = ty.bits() / parts.len() as u32;
                (0..).zip(parts).try_for_each(|(index, part)| {
                    self.assign(part, vector(move |a: u64, _, _| a >> (index * width)), &[whole])
                })
            }
            [whole, Operand::List(parts)] if matches!(parts.len(), 2 | 4) => {
                let pack =
                    |width: u32| vector(move |low: u64, high, _| low & ((1 << width) - 1) | high << width);
                let mut halves = parts.iter().map(|part| self.value(part, ty)).collect::<Result<Vec<_>>>()?;
                if halves.len() == 4 {
                    halves = halves.chunks(2).map(|pair| self.temporary(pack(ty.bits() / 4), pair)).collect();
                }
                self.assign(whole, pack(ty.bits() / 2), &halves)
            }
            _ => self.simple(operands, 1, ty, vector(|a: u64, _, _| a)),
        }
    }

    pub(super) fn address_space(
        &mut self,
        name: &str,
        modifiers: &mut Modifiers,
        operands: &[Operand<'a>],
    ) -> Result {
        let base = window(modifiers.space());
        let op = if name == "isspacep" {
            scalar(move |a, _, _| if base == 0 { a >= FIRST_ADDRESS } else { a >> 32 == base >> 32 }.into())
        } else if modifiers.has("u64") {
            let shift = if modifiers.has("to") { base.wrapping_neg() } else { base };
            vector(move |a: u64, _, _| a.wrapping_add(shift))
        } else {
            return unsupported();
        };
        self.simple(operands, 1, Type::Unsigned(64), op)
    }

    pub(super) fn load_or_store(
        &mut self,
        store: bool,
        modifiers: &mut Modifiers,
        operands: &'a [Operand<'a>],
    ) -> Result {
        let [first, second] = exactly(operands)?;
        let (address, data) = if store { (first, second) } else { (second, first) };
        let (ty, space, may_race) = (modifiers.ty()?, modifiers.space(), modifiers.ordering());
        let is_hint = |word: &str| {
            ["nc", "weak", "ca", "cg", "cs", "lu", "cv", "wb", "wt"].contains(&word)
                || word.starts_with("L1::")
                || word.starts_with("L2::")
        };
        while modifiers.take(|word| is_hint(word).then_some(())).is_some() {}
        let items = if let Operand::List(items) = data { items } else { std::slice::from_ref(data) };
        if items.len() != modifiers.choose(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1) {
            return Err("the operand does not match the vector's length".to_owned());
        }
        let values = items.iter().map(|item| if store { self.value(item, ty) } else { self.register(item) });
        let values = values.collect::<Result<_>>()?;
        let kind = if store { AccessKind::Store } else { AccessKind::Load };
        self.access(Access { kind, space, ty, offset: 0, values, may_race }, address, [ZERO; 2])
    }

    pub(super) fn atomic(
        &mut self,
        returns: bool,
        modifiers: &mut Modifiers,
        operands: &'a [Operand<'a>],
    ) -> Result {
        let (ty, space) = (modifiers.ty()?, modifiers.space());
        self.kernel.has_fence |= modifiers.ordering();
        let special = modifiers.one_of(&["cas", "exch", "inc", "dec"]);
        let update: Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync> = match (special, ty) {
            (Some("cas"), _) => {
                Box::new(move |old, expected, new| if old == ty.extend(expected) { new } else { old })
            }
            (Some("exch"), _) => Box::new(|_, new, _| new),
            (Some("inc"), _) => Box::new(move |old, top, _| if old >= ty.extend(top) { 0 } else { old + 1 }),
            (Some(_), _) => Box::new(move |old, top, _| old.wrapping_sub(1).min(ty.extend(top))),
            (None, Type::Float(format) | Type::Packed(format)) if modifiers.has("add") => {
                modifiers.has("noftz");
                let add = move |a, b| format.nearest_bits(format.decode(a) + format.decode(b));
                let packed = matches!(ty, Type::Packed(_));
                Box::new(
                    move |a, b, _| if packed { add(a, b) | add(a >> 16, b >> 16) << 16 } else { add(a, b) },
                )
            }
            (None, Type::Signed(_) | Type::Unsigned(_)) => {
                let Some(combine) = modifiers.take(reduction) else { return unsupported() };
                Box::new(move |old, operand, _| combine(ty.integer(old), ty.integer(operand)) as u64)
            }
            _ => return unsupported(),
        };
        let rest = operands.get(usize::from(returns)..).unwrap_or_default();
        let inputs = self.inputs(rest, if special == Some("cas") { 2 } else { 1 }, ty)?;
        let values = vec![if returns { self.register(&operands[0])? } else { SINK }];
        let access =
            Access { kind: AccessKind::Atomic(update), space, ty, offset: 0, values, may_race: false };
        self.access(access, &rest[0], [inputs[0], inputs[inputs.len() - 1]])
    }

    /// Completes an access with its address, and emits it.
    fn access(&mut self, mut access: Access, address: &Operand<'a>, operands: [Reg; 2]) -> Result {
        let len = access.ty.bytes() * access.values.len();
        let (base, offset) = self.address(address, &mut access.space, len)?;
        access.offset = offset;
        self.emit(Op::Access(Box::new(access)), SINK, &[base, operands[0], operands[1]]);
        Ok(())
    }

    /// The base register and the offset of an access of `len` bytes. The address may settle its `space`.
    pub(super) fn address(
        &mut self,
        address: &Operand<'a>,
        space: &mut Space,
        len: usize,
    ) -> Result<(Reg, u64)> {
        let Operand::Address(address) = address else { return Err("expected an address".to_owned()) };
        let (base, offset) = match **address {
            Operand::Integer(offset) => (ZERO, offset),
            Operand::Name(name, offset) => match self.symbol(name)? {
                Symbol::Register(base) => {
                    if *space == Space::Param && !self.calls.is_empty() {
                        *space = Space::Local;
                    }
                    (base, offset)
                }
                Symbol::Variable(home, start) => {
                    *space = home;
                    (ZERO, offset + start as i64)
                }
                _ => return Err(format!("`{name}` has no address")),
            },
            _ => return Err("malformed address".to_owned()),
        };
        if let Space::Shared | Space::Generic = space {
            self.kernel.shared_granule = self.kernel.shared_granule.min(len);
        }
        Ok((base, offset as u64))
    }
}
