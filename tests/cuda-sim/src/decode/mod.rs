//! Lowers a PTX kernel to steps over numbered registers, inlining the functions it calls.

mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod matrix;
mod memory;
mod modifiers;
mod names;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use modifiers::Modifiers;
use names::{Scope, Symbol};

use crate::exec::lanes::LaneOp;
use crate::exec::program::{Kernel, Op, RESERVED_REGISTERS, Reg, SINK, Step, ZERO};
use crate::ptx::{Function, Instruction, Operand, Source, Space, Statement, Type};

type Result<T = ()> = std::result::Result<T, String>;

/// `globals` has the addresses of the module's `.global` and `.const` variables.
pub fn decode<'a>(
    text: &Arc<str>,
    source: &'a Source<'a>,
    globals: &'a HashMap<String, (u64, usize)>,
    function: &'a Function<'a>,
) -> Result<Kernel> {
    let kernel = Kernel {
        name: function.name.to_owned(),
        text: text.clone(),
        registers: RESERVED_REGISTERS,
        shared_granule: 32,
        max_threads: function.max_threads,
        required_block: function.required_block,
        ..Kernel::default()
    };
    let mut decoder = Decoder {
        source,
        globals,
        kernel,
        scopes: Vec::new(),
        calls: Vec::new(),
        labels: Vec::new(),
        constants: HashMap::from([(0, ZERO)]),
        placed: HashMap::new(),
        predicates: HashSet::new(),
        guard: None,
        origin: 0..0,
    };
    decoder.entry(function).map_err(|error| {
        let instruction = text[decoder.origin.clone()].split_whitespace().collect::<Vec<_>>().join(" ");
        format!("kernel `{}`, at `{instruction}`: {error}", function.name)
    })?;
    Ok(decoder.kernel)
}

struct Decoder<'a> {
    source: &'a Source<'a>,
    globals: &'a HashMap<String, (u64, usize)>,
    kernel: Kernel,
    scopes: Vec<Scope<'a>>,
    /// The functions being inlined, each with the label that it returns to.
    calls: Vec<(&'a str, usize)>,
    /// The step that each label stands before.
    labels: Vec<usize>,
    constants: HashMap<u64, Reg>,
    /// Special registers and shared variables, which exist once however often they are named.
    placed: HashMap<&'a str, Symbol<'a>>,
    predicates: HashSet<Reg>,
    /// The guard and the source text of the instruction being lowered.
    guard: Option<(Reg, bool)>,
    origin: Range<usize>,
}

/// Checks the number of operands.
fn exactly<'a, const N: usize>(operands: &'a [Operand<'a>]) -> Result<&'a [Operand<'a>; N]> {
    operands.try_into().map_err(|_| format!("expected {N} operands"))
}

fn unsupported<T>() -> Result<T> {
    Err("unsupported instruction".to_owned())
}

impl<'a> Decoder<'a> {
    fn entry(&mut self, function: &'a Function<'a>) -> Result {
        let mut scope = Scope::default();
        for parameter in &function.parameters {
            let offset = self.kernel.parameter_bytes().next_multiple_of(parameter.align);
            self.kernel.parameters.push(offset..offset + parameter.bytes);
            scope.names.insert(parameter.name, Symbol::Variable(Space::Param, offset as u64));
        }
        self.block(scope, &function.body)?;
        self.guard = None;
        self.emit(Op::Exit, SINK, &[]);
        for step in &mut self.kernel.code {
            match &mut step.op {
                Op::Branch(target) => *target = self.labels[*target],
                Op::BranchTable(targets) => {
                    targets.iter_mut().for_each(|target| *target = self.labels[*target])
                }
                _ => {}
            }
        }
        self.kernel.local_bytes = self.kernel.local_bytes.next_multiple_of(16);
        Ok(())
    }

    fn block(&mut self, mut scope: Scope<'a>, body: &'a [Statement<'a>]) -> Result {
        // Labels may be used before they are defined.
        for statement in body {
            match statement {
                Statement::Label(name) => scope.names.insert(name, Symbol::Label(self.new_label())),
                Statement::BranchTargets(name, labels) => scope.names.insert(name, Symbol::Targets(labels)),
                _ => None,
            };
        }
        let depth = self.scopes.len();
        self.scopes.push(scope);
        for statement in body {
            match statement {
                Statement::Block(inner) => self.block(Scope::default(), inner)?,
                Statement::Register(name, ty) => _ = self.declare(depth, name, *ty),
                Statement::Registers(prefix, count, ty) => {
                    self.scopes[depth].ranges.push((prefix, *count, *ty))
                }
                Statement::Variable(variable) => {
                    let symbol = self.place(variable)?;
                    self.scopes[depth].names.insert(variable.name, symbol);
                }
                Statement::Label(name) => {
                    let label = self.label(&Operand::Name(name, 0))?;
                    self.labels[label] = self.kernel.code.len();
                }
                Statement::BranchTargets(..) => {}
                Statement::Instruction(instruction) => self.instruction(instruction)?,
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn instruction(&mut self, instruction: &'a Instruction<'a>) -> Result {
        let start = instruction.text.as_ptr().addr() - self.kernel.text.as_ptr().addr();
        self.origin = start..start + instruction.text.len();
        self.guard = match &instruction.guard {
            None => None,
            Some(Operand::Not(name)) => Some((self.register(&Operand::Name(name, 0))?, false)),
            Some(predicate) => Some((self.register(predicate)?, true)),
        };
        let (name, mut words) = Modifiers::split(instruction.opcode);
        let (modifiers, operands) = (&mut words, &instruction.operands[..]);
        match name {
            "ld" | "ldu" | "st" => self.load_or_store(name == "st", modifiers, operands),
            "atom" | "red" => self.atomic(name == "atom", modifiers, operands),
            "cvta" | "isspacep" => self.address_space(name, modifiers, operands),
            "mov" => self.mov(modifiers, operands),
            "cvt" => self.convert(modifiers, operands),
            "setp" | "set" => self.compare(name == "set", modifiers, operands),
            "selp" | "slct" => self.select(name == "slct", modifiers, operands),
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" => self.jump(name, modifiers, operands),
            "bar" | "barrier" => self.barrier(modifiers, operands),
            "shfl" | "vote" | "redux" | "match" => self.collective(name, modifiers, operands),
            "mma" => self.mma(modifiers, operands),
            "ldmatrix" => self.load_matrix(modifiers, operands),
            "cp" => self.async_copy(modifiers, operands),
            "activemask" => {
                modifiers.ty()?;
                let destination = self.register(&exactly::<1>(operands)?[0])?;
                self.emit(Op::ActiveMask, destination, &[]);
                Ok(())
            }
            "membar" | "fence" => {
                modifiers.ordering();
                self.kernel.has_fence = true;
                Ok(())
            }
            "add" | "min" | "max"
                if instruction.opcode.ends_with("16x2") && !instruction.opcode.ends_with("f16x2") =>
            {
                self.integer_pair(name, modifiers, operands)
            }
            _ => match modifiers.ty()? {
                ty if ty.is_float() => self.float(name, ty, modifiers, operands),
                ty => self.integer(name, ty, modifiers, operands),
            },
        }?;
        words.finish()
    }

    fn new_label(&mut self) -> usize {
        self.labels.push(0);
        self.labels.len() - 1
    }

    fn new_register(&mut self) -> Reg {
        self.kernel.registers += 1;
        self.kernel.registers - 1
    }

    fn emit(&mut self, op: Op, destination: Reg, sources: &[Reg]) {
        let sources = std::array::from_fn(|index| sources.get(index).copied().unwrap_or(ZERO));
        self.kernel.code.push(Step { op, guard: self.guard, destination, sources });
        self.kernel.origins.push(self.origin.clone());
    }

    /// Emits one part of an instruction that takes several steps, and gives the register of its result.
    fn temporary(&mut self, op: LaneOp, sources: &[Reg]) -> Reg {
        let result = self.new_register();
        self.emit(Op::Lanes(op), result, sources);
        result
    }

    fn assign(&mut self, destination: &Operand<'a>, op: LaneOp, sources: &[Reg]) -> Result {
        let destination = self.register(destination)?;
        self.emit(Op::Lanes(op), destination, sources);
        Ok(())
    }

    /// The registers of all operands but the first, of which there must be `count`.
    fn inputs(&mut self, operands: &[Operand<'a>], count: usize, ty: Type) -> Result<Vec<Reg>> {
        if operands.len() != count + 1 {
            return Err(format!("expected {} operands", count + 1));
        }
        operands[1..].iter().map(|operand| self.value(operand, ty)).collect()
    }

    /// Lowers `opcode destination, source...` to one step.
    fn simple(&mut self, operands: &[Operand<'a>], count: usize, ty: Type, op: LaneOp) -> Result {
        let sources = self.inputs(operands, count, ty)?;
        self.assign(&operands[0], op, &sources)
    }
}
