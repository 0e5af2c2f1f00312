//! The trained model, without the state that served only to train it.

use std::collections::BTreeMap;
use std::path::Path;

use super::Session;
use crate::collections::{HashMap, HashSet};
use crate::error::Result;
use crate::formats::{self, Tensors};
use crate::ir::graph::{DefUse, ValueId};
use crate::ir::{Block, DType, Op, Program, Role, Tensor, TensorType, Training, Var, VarKind};

impl Session {
    /// The parameters, statistics and averaged weights in fp32, under the names they had before the rewrite.
    ///
    /// The state of the optimizer, the loss scale, accumulation and the learning rate is left out.
    ///
    /// # Errors
    /// If the device fails.
    pub fn export(&mut self) -> Result<BTreeMap<String, Tensor>> {
        let Exported { needed, kept } = self.exported();
        self.unrounded_values(needed.into_iter().chain(kept))
    }

    /// Writes the export for Paddle, and returns what the user should know about it.
    ///
    /// The file has no names, and loads only with a program that has just its tensors. So it holds those of the
    /// program beside it, or else those of an inference model. The rest of the export goes to a second file.
    pub(crate) fn export_pdiparams(&mut self, path: &Path) -> Result<Vec<String>> {
        let Exported { needed, kept } = self.exported();
        let (program_path, mut notes) =
            (formats::paddle::program_beside(path).unwrap_or_default(), Vec::new());
        let wanted = formats::pdiparams_variables(path).unwrap_or_else(|error| {
            notes.push(format!("{} may not fit the program beside it: {error}", path.display()));
            None
        });
        let mut tensors = self.unrounded_values(needed.iter().cloned())?;
        if let Some(wanted) = wanted {
            let own: HashMap<&str, &Var> = self.initialised().map(|var| (var.name.as_str(), var)).collect();
            let has =
                |var: &Var| own.get(var.name.as_str()).is_some_and(|own| can_hold(var, own.ty.as_ref()));
            // Paddle numbers its names anew for each copy of a model, which keeps their order.
            let fits_in_order = wanted.len() == tensors.len()
                && wanted.iter().zip(tensors.values()).all(|(var, tensor)| can_hold(var, Some(&tensor.ty())));
            match wanted.iter().find(|var| !has(var)) {
                None => {
                    tensors = self.unrounded_values(wanted.iter().map(|var| var.name.clone()))?;
                    for (var, tensor) in wanted.iter().zip(tensors.values_mut()) {
                        *tensor = tensor.cast(var.dtype().unwrap_or(tensor.dtype()));
                    }
                }
                Some(_) if fits_in_order => {}
                Some(var) => notes.push(format!(
                    "{} will not load with {}, whose `{}` this program lacks, or has in another shape",
                    path.display(),
                    program_path.display(),
                    var.name
                )),
            }
        }
        let rest = needed.into_iter().chain(kept).filter(|name| !tensors.contains_key(name));
        let rest = self.unrounded_values(rest)?;
        if let Some(rest_path) = formats::write_pdiparams(path, &tensors, &rest)? {
            notes.push(format!(
                "{} holds only what its model reads; the other state, such as `{}`, is in {}",
                path.display(),
                rest.iter().max_by_key(|(_, tensor)| tensor.len()).map_or("", |(name, _)| name),
                rest_path.display()
            ));
        }
        Ok(notes)
    }

    fn exported(&self) -> Exported {
        let (program, training) = (&self.program, &self.training);
        let wiring = flattened(&program.main);
        let graph = DefUse::of(&wiring);
        let needed = needed_by_model(program, training, &graph);
        let serves_training = serving_training(program, training, &graph, &needed);
        let carried = carried_into(&graph, graph.values());
        let is_kept = |var: &Var| {
            let name = var.name.as_str();
            let is_worth_keeping = match graph.last_value(name) {
                // Paddle programs also make results persistable, just to fetch them.
                Some(_) => carried.contains(name) || program.startup.var(name).is_some(),
                // A number that no op uses is a setting that was left behind.
                None => var.ty.as_ref().is_some_and(|ty| ty.elements_given(0) > 1),
            };
            is_worth_keeping && !serves_training.contains(name)
        };
        let added: HashSet<&String> =
            training.masters.iter().chain(&training.compensations).map(|it| &it.1).collect();
        // In Paddle, the flat copy of a recurrent layer shares memory with its weights. Here it goes stale.
        let flat: HashSet<&String> =
            program.startup.ops.iter().flat_map(|op| op.outputs.get("FusedOutput")).collect();
        let mut exported = Exported::default();
        for var in self.initialised().filter(|var| !added.contains(&var.name) && !flat.contains(&var.name)) {
            if var.kind == VarKind::Param || needed.contains(var.name.as_str()) {
                exported.needed.push(var.name.clone());
            } else if is_kept(var) {
                exported.kept.push(var.name.clone());
            }
        }
        exported
    }

    /// Persistables in at least fp32, from their masters or as they were loaded.
    fn unrounded_values(&mut self, names: impl Iterator<Item = String>) -> Result<Tensors> {
        let masters: HashMap<&String, &String> =
            self.training.masters.iter().map(|(param, master)| (param, master)).collect();
        let mut values = Tensors::new();
        for name in names {
            let tensor = match self.unrounded.get(&name) {
                Some(tensor) => tensor.cast(DType::Fp32),
                None => self.engine.get(masters.get(&name).unwrap_or(&&name))?,
            };
            values.insert(name, tensor.cast(tensor.dtype().widened()));
        }
        Ok(values)
    }
}

/// The names in an export.
#[derive(Default)]
struct Exported {
    /// Parameters, and the state that the loss or an output depends on.
    needed: Vec<String>,
    /// The model's other state, such as an average of the weights and the count of its steps.
    kept: Vec<String>,
}

fn can_hold(var: &Var, ty: Option<&TensorType>) -> bool {
    let types = var.ty.as_ref().zip(ty);
    types.is_some_and(|(own, ty)| own.shape_agrees(ty) && own.dtype.is_float() == ty.dtype.is_float())
}

/// The variables whose values from before the step `values` depend on.
fn carried_into<'a>(graph: &DefUse<'a>, values: impl Iterator<Item = ValueId>) -> HashSet<&'a str> {
    let reached = graph.walk_back(values, |_| true, |_| true).values.into_iter();
    reached.filter(|&value| graph.writer(value).is_none()).map(|value| graph.name(value)).collect()
}

/// The state that the results depend on.
fn needed_by_model<'a>(program: &Program, training: &Training, graph: &DefUse<'a>) -> HashSet<&'a str> {
    let mut results: Vec<&str> = program.loss.iter().chain(&program.outputs).map(String::as_str).collect();
    if results.is_empty() || !program.trains() {
        let forward = program.main.nested_ops().filter(|op| op.role == Role::Forward);
        results.extend(forward.flat_map(|op| op.outputs.names()));
    }
    let mut needed = carried_into(graph, results.into_iter().filter_map(|name| graph.last_value(name)));
    // Paddle's own mixed precision scales the loss in the forward pass.
    needed.retain(|name| Some(*name) != training.loss_scale.as_deref());
    needed
}

/// Every variable that has a say in an update, in this step or a later one, other than through the `model`.
fn serving_training<'a>(
    program: &'a Program,
    training: &'a Training,
    graph: &DefUse<'a>,
    model: &HashSet<&str>,
) -> HashSet<&'a str> {
    let mut roots: HashSet<&str> =
        program.main.nested_ops().flat_map(|op| op.outputs.get("ParamOut")).map(String::as_str).collect();
    if roots.is_empty() {
        roots.extend(program.params().filter(|var| var.is_trainable()).map(|var| var.name.as_str()));
    }
    let recorded =
        [&training.learning_rate, &training.loss_scale, &training.found_infinite].into_iter().flatten();
    let halves = training.masters.iter().map(|(param, _)| param);
    roots.extend(recorded.chain(halves).chain(&training.scale_counters).map(String::as_str));
    let is_state = |name: &&&str| {
        roots.contains(*name)
            || !model.contains(*name) && program.main.var(name).is_some_and(Var::is_persistable)
    };
    let mut found = roots.clone();
    loop {
        let ends = found.iter().filter(is_state).filter_map(|name| graph.last_value(name));
        let (reached, known) = (graph.walk_back(ends, |_| true, |_| true), found.len());
        found.extend(reached.values.into_iter().map(|value| graph.name(value)));
        if found.len() == known {
            return found;
        }
    }
}

/// The wiring of a block with its sub-blocks opened, since one of them may hold both the update and an average.
fn flattened(block: &Block) -> Block {
    fn append<'a>(flat: &mut Block, block: &'a Block, conditions: &[&'a str]) {
        for op in &block.ops {
            if op.blocks.is_empty() {
                // An op that may not run may leave the old value.
                let old =
                    op.outputs.names().filter(|name| !conditions.is_empty() && block.var(name).is_none());
                let mut wiring = Op::new("");
                wiring.inputs.set("X", op.inputs.names().chain(conditions.iter().copied()).chain(old));
                wiring.outputs.set("Out", op.outputs.names());
                flat.ops.push(wiring);
            }
            let own = op.inputs.entries().filter(|(slot, _)| slot.starts_with("Cond")).map(|(_, name)| name);
            let conditions: Vec<&str> = conditions.iter().copied().chain(own).collect();
            op.blocks.iter().for_each(|inner| append(flat, inner, &conditions));
        }
    }
    let mut flat = Block::default();
    append(&mut flat, block, &[]);
    flat
}
