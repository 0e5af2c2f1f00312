//! The ops that give a value a name: inputs, persistables and outputs.

use super::super::attr;
use super::super::extras::{OpExtras, VarExtras, unpack};
use super::super::wire;
use super::{Held, Misfit, Reader, flag, only_result};
use crate::formats::import::Outcome;
use crate::formats::import::value::Contents;
use crate::formats::limits::excerpt;
use crate::ir::{DType, Op, Var, VarKind};

/// The name that an op gives to a value.
pub(super) fn name_in(op: &wire::Op) -> Option<&str> {
    let key = match op.name.as_str() {
        "p" => return op.attrs.get(3)?.as_str(),
        "1.data" | "1.feed" | "1.fetch" => "name",
        "0.set_parameter" => "parameter_name",
        "0.shadow_output" => "output_name",
        _ => return None,
    };
    attr::find(&op.attrs, key)?["D"].as_str()
}

fn name_of(op: &wire::Op) -> Outcome<String> {
    name_in(op).map(str::to_owned).ok_or_else(|| "it has no name".to_owned())
}

impl Reader<'_> {
    /// Its attributes are `[distributed, is_parameter, need_clip, name]`, and its flags
    /// `[persistable, stop_gradient, trainable]`. A file that is saved only for inference has no flags.
    pub(super) fn parameter(&mut self, op: &wire::Op) -> Outcome<()> {
        let is_set =
            |value: Option<&serde_json::Value>| value.is_some_and(|value| value == 1 || value == true);
        let mut var = self.var(name_of(op)?, VarKind::Param, &only_result(op)?.ty)?;
        var.stop_gradient = is_set(op.flags.get(1)) || op.flags.len() > 2 && !is_set(op.flags.get(2));
        // A recurrent layer's dropout state is in no file of weights.
        if !op.flags.is_empty() && !is_set(op.flags.first()) {
            var.kind = VarKind::Temp;
        } else if !var.dtype().is_some_and(DType::is_float) {
            var.kind = VarKind::State;
        }
        let parameter = Some([0, 1, 2].map(|position| is_set(op.attrs.get(position)).into()));
        var.paddle = self.packer.pack(&VarExtras { parameter, ..unpack(&var.paddle)? });
        self.declare(op, var)
    }

    pub(super) fn data(&mut self, op: &wire::Op) -> Outcome<()> {
        let kind = if flag(op, "persistable", 0) { VarKind::State } else { VarKind::Data };
        let var = self.var(name_of(op)?, kind, &only_result(op)?.ty)?;
        self.declare(op, Var { stop_gradient: flag(op, "stop_gradient", 0), ..var })
    }

    fn declare(&mut self, op: &wire::Op, var: Var) -> Outcome<()> {
        let cell = match self.named.get(&var.name) {
            Some((earlier, _)) if earlier.ty != var.ty => {
                return Err(format!("`{}` is declared twice, with different types", excerpt(&var.name)));
            }
            Some((_, Some(cell))) => *cell,
            _ => {
                let cell = self.new_cell(&var);
                self.named.insert(var.name.clone(), (var, Some(cell)));
                cell
            }
        };
        self.bind(only_result(op)?.id, Held::One(cell))
    }

    /// Makes a value that of the variable `name`: by renaming it if nobody knows it yet, or else by a copy.
    fn publish(&mut self, op: &wire::Op, kind: VarKind, may_rename: bool) -> Outcome<usize> {
        let (name, cell) = (name_of(op)?, self.cell(op, 0)?);
        let source = self.cells[cell].name.clone();
        if source == name {
            return Ok(cell);
        }
        let is_new = !self.named.contains_key(&name);
        if is_new {
            let tagged = self.types.get(&op.operands()[0].id).copied().ok_or("its operand has no type")?;
            let stop_gradient = self.graph.program.main.var(&source).is_some_and(|var| var.stop_gradient);
            let mut var = Var { stop_gradient, ..self.var(name.clone(), kind, tagged)? };
            if let (Some(declared), Some(computed)) = (&mut var.ty, &self.cells[cell].ty) {
                declared.dtype = computed.dtype;
            }
            self.named.insert(name.clone(), (var, None));
        }
        if is_new && may_rename && !self.cells[cell].is_pinned && self.depth == 0 {
            self.cells[cell].is_pinned = true;
            self.renames.insert(source, name);
        } else {
            self.push(Op::new("assign").input("X", source).output("Out", name), &OpExtras::default());
        }
        Ok(cell)
    }

    pub(super) fn fetch(&mut self, op: &wire::Op) -> Outcome<()> {
        // A loss keeps its id, so it keeps its name.
        let is_read_elsewhere = op.operands().first().is_some_and(|operand| self.readers[&operand.id] > 1);
        let cell = self.publish(op, VarKind::Temp, !is_read_elsewhere)?;
        let column = attr::find(&op.attrs, "col").and_then(|column| column["D"].as_i64());
        self.fetches.push((column.unwrap_or_default(), name_of(op)?));
        op.results().iter().try_for_each(|result| self.bind(result.id, Held::One(cell)))
    }

    pub(super) fn initialise(&mut self, op: &wire::Op) -> Result<(), Misfit> {
        let is_parameter = op.name == "0.set_parameter";
        let name = name_of(op)?;
        // In a main program, `shadow_output` also just labels a value.
        if !self.is_startup && !is_parameter && !self.named.contains_key(&name) {
            return Err(Misfit::Unsupported(String::new()));
        }
        self.publish(op, if is_parameter { VarKind::Param } else { VarKind::State }, self.is_startup)?;
        Ok(())
    }

    /// Where the source was made only to be copied, its op writes the target itself.
    pub(super) fn assign_out(&mut self, op: &wire::Op) -> Result<(), Misfit> {
        let (source, target) = (self.cell(op, 0)?, self.cell(op, 1)?);
        only_result(op)?;
        self.result(op, 0, Held::One(target))?;
        let (from, to) = (self.cells[source].name.clone(), self.cells[target].name.clone());
        let is_made_for_it = self.readers[&op.operands()[0].id] == 1
            && from == format!("{}{}", self.prefix, op.operands()[0].id)
            && self.cells[source].ty == self.cells[target].ty;
        let block = &mut self.graph.program.main;
        match block.ops.last_mut().filter(|last| is_made_for_it && last.outputs.names().eq([from.as_str()])) {
            Some(last) if last.blocks.is_empty() => {
                last.outputs.rename(&from, &to);
                self.cells[source].contents = Contents::Computed;
                self.renames.insert(from, to);
            }
            _ => self.push(Op::new("assign").input("X", from).output("Out", to), &OpExtras::default()),
        }
        Ok(())
    }
}
