//! Branches, calls, barriers and warp collectives.

use super::names::{Scope, Symbol};
use super::{Decoder, Modifiers, Result, exactly, unsupported};
use crate::exec::program::{Collective, Op, Reg, SINK, Shuffle, Vote};
use crate::ptx::{Operand, Type};

const WORD: Type = Type::Unsigned(32);

impl<'a> Decoder<'a> {
    pub(super) fn jump(
        &mut self,
        name: &str,
        modifiers: &mut Modifiers,
        operands: &'a [Operand<'a>],
    ) -> Result {
        modifiers.has("uni");
        let mut index = Vec::new();
        let op = match (name, operands) {
            ("call", _) => return self.inline(operands),
            ("bra", [label]) => Op::Branch(self.label(label)?),
            ("brx", [selector, table]) if modifiers.has("idx") => {
                let Symbol::Targets(labels) = self.named(table)? else { return unsupported() };
                index.push(self.value(selector, WORD)?);
                Op::BranchTable(labels.iter().map(|label| self.label(label)).collect::<Result<_>>()?)
            }
            ("ret", []) => self.calls.last().map_or(Op::Exit, |&(_, end)| Op::Branch(end)),
            ("exit", []) => Op::Exit,
            ("trap", []) => Op::Trap,
            _ => return unsupported(),
        };
        self.emit(op, SINK, &index);
        Ok(())
    }

    fn inline(&mut self, operands: &'a [Operand<'a>]) -> Result {
        use Operand::{List, Name};
        let (results, name, arguments): (&[_], _, &[_]) = match operands {
            [List(results), Name(name, 0), List(arguments)] => (results, *name, arguments),
            [List(results), Name(name, 0)] => (results, *name, &[]),
            [Name(name, 0), List(arguments)] => (&[], *name, arguments),
            [Name(name, 0)] => (&[], *name, &[]),
            _ => return Err("indirect calls are not supported".to_owned()),
        };
        let callee = self.source.functions.iter().find(|function| function.name == name);
        let callee = callee.ok_or_else(|| format!("`{name}` is not defined in this module"))?;
        if self.calls.iter().any(|&(caller, _)| caller == name) {
            return Err("recursion is not supported".to_owned());
        }
        if (results.len(), arguments.len()) != (callee.results.len(), callee.parameters.len()) {
            return Err(format!("the call does not match the signature of `{name}`"));
        }
        let mut scope = Scope::default();
        for (formal, actual) in
            callee.results.iter().chain(&callee.parameters).zip(results.iter().chain(arguments))
        {
            scope.names.insert(formal.name, self.named(actual)?);
        }
        let end = self.new_label();
        if let Some((predicate, wanted)) = self.guard {
            self.guard = Some((predicate, !wanted));
            self.emit(Op::Branch(end), SINK, &[]);
        }
        let caller_scopes = std::mem::take(&mut self.scopes);
        self.calls.push((name, end));
        self.block(scope, &callee.body)?;
        self.calls.pop();
        self.scopes = caller_scopes;
        self.labels[end] = self.kernel.code.len();
        Ok(())
    }

    pub(super) fn barrier(&mut self, modifiers: &mut Modifiers, operands: &'a [Operand<'a>]) -> Result {
        modifiers.has("cta");
        modifiers.has("aligned");
        match (modifiers.one_of(&["warp", "sync", "red"]), operands) {
            (Some("warp"), [members]) if modifiers.has("sync") => {
                let members = self.value(members, WORD)?;
                self.emit(Op::Collective { kind: Collective::Sync, members, flag: SINK }, SINK, &[]);
            }
            (Some("sync"), [Operand::Integer(_)]) => self.emit(Op::Barrier(None), SINK, &[]),
            (Some("red"), [destination, Operand::Integer(_), predicate]) => {
                modifiers.ty()?;
                let vote = modifiers.choose(&[("and", Vote::All), ("or", Vote::Any), ("popc", Vote::Count)]);
                let (destination, predicate) =
                    (self.register(destination)?, self.value(predicate, Type::Predicate)?);
                self.emit(Op::Barrier(Some(vote.ok_or("unsupported reduction")?)), destination, &[predicate]);
            }
            _ => return unsupported(),
        }
        Ok(())
    }

    pub(super) fn collective(
        &mut self,
        name: &str,
        modifiers: &mut Modifiers,
        operands: &'a [Operand<'a>],
    ) -> Result {
        let ty = modifiers.ty()?;
        let kind = match name {
            _ if !modifiers.has("sync") || ty.is_float() => None,
            "shfl" => {
                use Shuffle::*;
                let modes = [("up", Up), ("down", Down), ("bfly", Butterfly), ("idx", Index)];
                modifiers.choose(&modes).map(Collective::Shuffle)
            }
            "vote" if modifiers.has("ballot") => Some(Collective::Ballot),
            "vote" => {
                let votes = [("all", Vote::All), ("any", Vote::Any), ("uni", Vote::Uniform)];
                modifiers.choose(&votes).map(Collective::Vote)
            }
            "match" => modifiers.has("any").then_some(Collective::MatchAny(ty)),
            _ => modifiers.take(reduction).map(|combine| Collective::Reduce(ty, combine)),
        };
        let Some(kind) = kind else { return unsupported() };
        let count = if name == "shfl" { 3 } else { 1 };
        let inputs = self.inputs(operands, count + 1, WORD)?;
        let [destination, flag] = self.destinations(&operands[0])?;
        self.emit(Op::Collective { kind, members: inputs[count], flag }, destination, &inputs[..count]);
        Ok(())
    }

    /// The registers of `a|b`, or of a lone `a`.
    pub(super) fn destinations(&mut self, operand: &'a Operand<'a>) -> Result<[Reg; 2]> {
        let Operand::Pair(pair) = operand else { return Ok([self.register(operand)?, SINK]) };
        let [first, second] = exactly(&pair[..])?;
        Ok([self.register(first)?, self.register(second)?])
    }
}

/// The integer operations that `redux` and `atom` share.
pub fn reduction(name: &str) -> Option<fn(i128, i128) -> i128> {
    Some(match name {
        "add" => |a, b| a + b,
        "min" => i128::min,
        "max" => i128::max,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        _ => return None,
    })
}
