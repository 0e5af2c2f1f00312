//! Reading and writing a session's persistable variables.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::ranks::RANK_MARK;
use super::session::mean;
use super::{LoadReport, Session};
use crate::error::{Error, Result, suggest};
use crate::ir::{DType, Role, Tensor, TensorType, Var, VarKind};

impl Session {
    /// The value of a parameter or other persistable variable.
    ///
    /// # Errors
    /// If there is no such variable, or it has no value yet.
    pub fn get(&mut self, name: &str) -> Result<Tensor> {
        self.persistable(name)?;
        self.engine.get(name)
    }

    /// Sets persistable variables by name, rounding floats to each variable's dtype.
    ///
    /// A master takes its parameter's unrounded value, and a parameter its master's, unless both are given.
    ///
    /// # Errors
    /// If a name is unknown or a tensor does not fit its variable. Nothing has changed then.
    pub fn load_weights(&mut self, weights: &BTreeMap<String, Tensor>) -> Result<()> {
        self.load(weights).map(drop)
    }

    /// As [`Self::load_weights`], and says how many were loaded, which are missing and which masters were rebuilt.
    ///
    /// # Errors
    /// As [`Self::load_weights`].
    pub fn load(&mut self, weights: &BTreeMap<String, Tensor>) -> Result<LoadReport> {
        let partners: HashMap<&str, &str> = (self.training.masters.iter())
            .flat_map(|(param, master)| [(param.as_str(), master.as_str()), (master, param)])
            .collect();
        let (mut loads, mut loaded) = (Vec::new(), 0);
        for (name, tensor) in weights {
            // Startup may set up state that only another main program has, such as its optimizer's.
            // A checkpoint may have the sums of other ranks.
            let is_foreign = self.program.startup.var(name).is_some() || name.contains(RANK_MARK);
            if self.program.main.var(name).is_none() && is_foreign {
                continue;
            }
            loaded += 1;
            let partner = partners.get(name.as_str()).filter(|partner| !weights.contains_key(**partner));
            for target in std::iter::once(name.as_str()).chain(partner.copied()) {
                let ty = self.persistable(target)?;
                loads.push((target.to_owned(), fitted(name, tensor, ty)?, ty.dtype));
            }
        }
        // What an old weight was owed is not owed to a new one.
        for (param, compensation) in &self.training.compensations {
            if let Some(new) = weights.get(param).filter(|_| !weights.contains_key(compensation)) {
                let zeros = Tensor::from_bytes(DType::Bf16, new.shape(), vec![0; 2 * new.len()])?;
                loads.push((compensation.clone(), zeros, DType::Bf16));
            }
        }
        let written = self.written_by_main();
        let frozen: HashSet<String> = loads
            .iter()
            .map(|(name, ..)| name)
            .filter(|name| !written.contains(name.as_str()))
            .cloned()
            .collect();
        for (name, tensor, dtype) in loads {
            self.engine.set(&name, &tensor.cast(dtype))?;

            self.unrounded.remove(&name);
            if dtype.is_half() && !tensor.dtype().is_half() && frozen.contains(&name) {
                self.unrounded.insert(name, tensor);
            }
        }
        self.scale = None;
        Ok(self.account_for(weights, loaded))
    }

    fn account_for(&mut self, weights: &BTreeMap<String, Tensor>, loaded: usize) -> LoadReport {
        let (mut covered, mut rebuilt_masters) = (HashSet::new(), Vec::new());
        for (param, master) in &self.training.masters {
            covered.insert(master);
            let Some(source) = weights.get(master).or(weights.get(param)) else { continue };
            covered.insert(param);
            self.rebuilt.remove(param);
            rebuilt_masters.extend(source.dtype().is_half().then(|| param.clone()));
        }
        self.rebuilt.extend(rebuilt_masters.iter().cloned());
        let params = self.program.params().map(|var| &var.name);
        let missing = params.filter(|name| !covered.contains(name) && !weights.contains_key(*name));
        LoadReport { loaded, missing: missing.cloned().collect(), rebuilt_masters }
    }

    /// Every persistable variable that has a value, as it is: half weights, masters, optimizer state and all.
    ///
    /// # Errors
    /// If the device fails.
    pub fn state(&mut self) -> Result<BTreeMap<String, Tensor>> {
        let names: Vec<String> = self.initialised().map(|var| var.name.clone()).collect();
        names.into_iter().map(|name| Ok((name.clone(), self.engine.get(&name)?))).collect()
    }

    pub(super) fn persistables(&self) -> impl Iterator<Item = &Var> {
        self.program.main.vars().filter(|var| var.is_persistable() && var.ty.is_some())
    }

    pub(super) fn read_settings(&mut self) -> Result<BTreeMap<String, f64>> {
        let written = self.written_by_main();
        let is_setting = |var: &&Var| {
            let is_number = var.ty.as_ref().is_some_and(|ty| ty.elements_given(0) == 1);
            var.kind == VarKind::State && is_number && !written.contains(var.name.as_str())
        };
        let names: Vec<String> = self.initialised().filter(is_setting).map(|var| var.name.clone()).collect();
        names.into_iter().map(|name| Ok((name.clone(), mean(&self.engine.get(&name)?)))).collect()
    }

    pub(crate) fn initialised(&self) -> impl Iterator<Item = &Var> {
        self.persistables().filter(|var| self.engine.is_initialised(&var.name))
    }

    /// The rate and its counter, in a program that has a schedule.
    pub(super) fn schedule_state(&self) -> impl Iterator<Item = &str> {
        let of_schedule =
            self.program.main.nested_ops().filter(|op| op.role == Role::Lr && op.blocks.is_empty());
        of_schedule
            .flat_map(|op| op.outputs.names())
            .filter(|name| self.program.main.var(name).is_some_and(Var::is_persistable))
    }

    pub(super) fn written_by_main(&self) -> HashSet<&str> {
        self.program.main.nested_ops().flat_map(|op| op.outputs.names()).collect()
    }

    fn persistable(&self, name: &str) -> Result<&TensorType> {
        let ty =
            self.program.main.var(name).filter(|var| var.is_persistable()).and_then(|var| var.ty.as_ref());
        ty.ok_or_else(|| {
            let hint = suggest(name, self.persistables().map(|var| var.name.as_str()));
            Error::data(format!("the program has no parameter or state called `{name}`{hint}"))
        })
    }
}

/// The tensor in the variable's shape. One number fits `[]` and `[1]` alike.
fn fitted(name: &str, tensor: &Tensor, ty: &TensorType) -> Result<Tensor> {
    let tensor = match ty.dims() {
        Some(dims) if tensor.len() == 1 && ty.elements_given(0) == 1 => tensor.reshaped(&dims)?,
        _ => tensor.clone(),
    };
    if ty.shape_agrees(&tensor.ty()) && ty.dtype.is_float() == tensor.dtype().is_float() {
        return Ok(tensor);
    }
    let is_transposed = ty.shape.len() == 2 && ty.shape.iter().eq(tensor.ty().shape.iter().rev());
    let advice = match is_transposed && ty.shape[0] != ty.shape[1] {
        true => "it may need transposing",
        false => "use the weights that belong to this program",
    };
    Err(Error::data(format!("`{name}` is {}, but the program declares {ty}; {advice}", tensor.ty())))
}
