//! A program with its state on a device.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use indexmap::{IndexMap, IndexSet};

use super::data::{Batch, FeedTypes, Input};
use super::domain::domains;
use super::engine::{Engine, EngineOptions, Keys, NextFeed, PlanId};
use super::evaluate::Metrics;
use super::ranks::require_same_program;
use super::variants::{MOST_KEPT, Variants};
use super::{DeviceChoice, StepReport, Stream, World};
use crate::error::{Error, Result, suggest};
use crate::ir::graph::{DefUse, OpId};
use crate::ir::{Block, DType, Dialect, Op, Program, Slots, Tensor, Training, Var, VarKind};
use crate::kernel::scalar::derive_key;
use crate::ops::is_collective;
use crate::passes::{forward_only, require_not_negative, training_of};
use crate::plan::{Needed, Obstacles, drop_obstacles, has_obstacles};
use crate::setting::{self, Spelling, setting_at};
use crate::verify::declare_temporaries;

/// Runs a program: trains it step by step, evaluates it, and reads and writes its state.
///
/// ```
/// use halfpass::{Program, Session, SessionOptions, Tensor};
///
/// # fn main() -> halfpass::Result<()> {
/// let program = Program::from_json(
///     r#"{"format": "halfpass", "version": 1, "loss": "loss",
///         "main": {"vars": [{"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, 1]}],
///                  "ops": [{"type": "mean", "inputs": {"X": ["x"]}, "outputs": {"Out": ["loss"]}}]}}"#,
/// )?;
/// let mut session = Session::new(&program, SessionOptions::default())?;
/// let batch = [("x".to_owned(), Tensor::from_f32(&[2, 1], &[1.0, 2.0])?)].into();
/// assert_eq!(session.step(&batch)?.loss, Some(1.5));
/// # Ok(())
/// # }
/// ```
pub struct Session {
    /// Has its temporaries declared, and no weights.
    pub(crate) program: Program,
    pub(crate) training: Training,
    pub(super) engine: Engine,
    pub(crate) options: SessionOptions,
    /// The data variables that the main program reads.
    pub(crate) inputs: Vec<Input>,
    /// The number of the next step.
    pub(crate) step: u64,
    /// The runs since the last step that were no steps. Each draws other random numbers.
    passes: u64,

    /// What was loaded into half variables that have no master and never change.
    pub(super) unrounded: BTreeMap<String, Tensor>,
    /// Numbers that startup sets and no step changes, such as a learning rate, as startup set them.
    pub(super) settings: BTreeMap<String, f64>,
    /// The loss scale that the next step uses, once it has been read.
    pub(super) scale: Option<f64>,
    /// The last step failed on the device, and may have changed state all the same.
    pub(super) spoiled: bool,
    /// The parameters whose masters were last set from half values.
    pub(super) rebuilt: BTreeSet<String>,
    /// The caller sets the learning rate.
    pub(super) rate_is_driven: bool,
    /// The automatic choice of a device fell back to the CPU.
    pub(crate) fell_back: bool,

    pub(super) reported: Reported,
    /// The most recently used comes last.
    pub(super) plans: IndexMap<PlanKey, Plan>,
    pub(super) forward: Option<Forward>,
    pub(super) variants: Variants,
}

/// What a step reads back for its report.
pub(super) struct Reported {
    fetches: Vec<String>,
    /// Those of them that the caller gets.
    asked: Vec<String>,
    /// The program has an optimizer.
    updates: bool,
    /// Holds in the steps that clip, which with accumulation are not all.
    clips: Option<String>,
}

impl Reported {
    pub fn of(program: &Program, training: &Training, fetch: &[String]) -> Self {
        let clips = training.grad_norm.as_deref().and_then(|norm| condition_of(&program.main, norm));
        // What a PyTorch model returns beside its loss is what its author wants to see.
        let returned = program.outputs.iter().filter(|_| program.is_from(Dialect::Torch));
        let asked = Vec::from_iter(fetch.iter().chain(returned).cloned());
        let fetches = step_fetches(program, training, asked.iter().chain(&clips));
        Self { fetches, asked, updates: program.has_optimizer(), clips }
    }
}

/// The block, the types of the batch, and what is fetched.
pub(super) type PlanKey = (Purpose, FeedTypes, Vec<String>);

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("step", &self.step)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

/// How a [`Session`] runs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SessionOptions {
    /// Where to run.
    pub device: DeviceChoice,
    /// The number of CPU threads; 0, the default, is one for each core.
    pub threads: usize,
    /// Decides initial weights and dropout masks.
    pub seed: u64,
    /// Whether kernels are fused, as they are by default. Fusion keeps every declared rounding.
    pub fusion: bool,
    /// Whether the backward pass computes activations again instead of keeping them. It saves memory, costs
    /// time, and changes no bit. It is off by default.
    pub recompute: bool,
    /// Variables that every step returns.
    pub fetch: Vec<String>,
    /// The ranks of a data-parallel run; by default this process is on its own.
    pub world: World,
    /// How notes, warnings and reports spell settings.
    pub spelling: Spelling,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            threads: 0,
            seed: 0,
            fusion: true,
            recompute: false,
            fetch: Vec::new(),
            world: World::default(),
            spelling: setting::plainly,
        }
    }
}

/// Which block a plan runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    Step,
    Evaluate,
    /// Whether each of some values of a step is finite, with no change of state.
    Inspect,
}

/// A block that is compiled for one batch shape.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Plan {
    pub id: PlanId,
    pub fetches: usize,
}

pub(super) struct Forward {
    pub block: Block,
    pub metrics: Metrics,
}

impl Forward {
    /// The ops that `names` depend on, so that data which only other ops read need not be given.
    fn behind(&self, names: &[String]) -> Block {
        let graph = DefUse::of(&self.block);
        // Other ranks wait for a collective whether or not this one needs its result.
        let collectives = (0..self.block.ops.len()).filter(|&op| is_collective(&self.block.ops[op].kind));
        let exchanged = collectives.flat_map(|op| graph.writes(OpId(op))).map(|write| write.value);
        let wanted = names.iter().filter_map(|name| graph.last_value(name));
        let mut needed = graph.ops_behind(wanted.chain(exchanged)).into_iter();
        let mut block = self.block.clone();
        block.ops.retain(|_| needed.next().unwrap_or(true));
        block
    }
}

impl Session {
    /// Verifies the program, opens the device, runs startup and loads [`Program::weights`].
    ///
    /// # Errors
    /// If the program is invalid or has an op that cannot run, or the device is missing or too small.
    pub fn new(program: &Program, mut options: SessionOptions) -> Result<Self> {
        let mut program = program.clone();
        declare_temporaries(&mut program)?;
        check_fetches(&program.main, &options.fetch)?;
        program.make_runnable(&options.fetch)?;
        let originals = program.take_originals();
        let mut weights = std::mem::take(&mut program.weights);
        let training = training_of(&program);

        require_same_program(&options.world, &program, format!("{:?}", options.device).to_lowercase())?;
        options.seed = options.world.first(options.seed)?;
        let (device, fell_back) = options.device.open(options.threads, &options.world)?;

        let engine_options = EngineOptions {
            fusion: options.fusion,
            recompute: options.recompute,
            ..EngineOptions::default()
        };
        let mut session = Self {
            engine: Engine::new(device, &program, engine_options)?,
            inputs: inputs_of(&program.main),
            step: 0,
            passes: 0,

            unrounded: BTreeMap::new(),
            settings: BTreeMap::new(),
            scale: None,
            spoiled: false,
            rebuilt: BTreeSet::new(),
            rate_is_driven: false,
            fell_back,

            reported: Reported::of(&program, &training, &options.fetch),
            plans: IndexMap::new(),
            forward: None,
            variants: Variants::default(),
            program,
            training,
            options,
        };
        session.run_startup().map_err(|error| error.context("startup"))?;
        session.settings = session.read_settings()?;
        let came_as_half = |param: &&String| originals.get(*param).is_some_and(|it| it.dtype().is_half());
        let rebuilt =
            Vec::from_iter(session.training.masters.iter().map(|it| &it.0).filter(came_as_half).cloned());
        weights.extend(originals);
        session.load_weights(&weights)?;
        session.rebuilt.extend(rebuilt);
        Ok(session)
    }

    /// `cpu` or `cuda`.
    pub fn device(&self) -> &'static str {
        self.engine.device_name()
    }

    /// What the device has had to say since the last call, such as that a library was given up on. Each note begins
    /// with `CUDA: `. Work that has an observer sends them there instead, as [`Event::Note`](crate::Event::Note).
    pub fn take_notes(&mut self) -> Vec<String> {
        let notes = self.engine.take_notes().into_iter();
        notes.map(|note| format!("{}: {note}", self.device().to_uppercase())).collect()
    }

    /// The number of steps done, counting those before a resume.
    pub fn steps_done(&self) -> u64 {
        self.step
    }

    /// Runs the main program once. `batch` has a tensor for each data variable that the program reads.
    ///
    /// The first step with a new batch shape also compiles a plan for that shape, and the last 32 are kept. A program
    /// that came from a [`Template`](crate::Template) is first made again for those sizes.
    ///
    /// # Errors
    /// If the batch does not fit the program, an index in it is out of range, or the device fails.
    pub fn step(&mut self, batch: &BTreeMap<String, Tensor>) -> Result<StepReport> {
        let batch = self.batch_of(("the batch", batch), None, |session| session.inputs.clone())?;
        self.train_on(&batch, &mut Vec::new)
    }

    /// Sets the learning rate for the steps that follow. A checkpoint keeps it.
    ///
    /// # Errors
    /// If the rate is negative or not finite, or the program has no optimizer, or has a schedule of its own.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        require_not_negative("lr", lr)?;
        let name = match &self.training.learning_rate {
            Some(name) if self.settings.contains_key(name) || self.is_given_state(name) => name.clone(),
            Some(name) => {
                return Err(Error::setting(format!(
                    "the program works out its rate `{name}` by itself; make it constant with {} first",
                    setting_at("lr_schedule", "constant")
                )));
            }
            None => return Err(Error::setting("the program has no optimizer, and so no learning rate")),
        };
        self.set_number(&name, lr)
    }

    /// Sets a floating persistable that holds one number, such as the rate of a group of parameters.
    ///
    /// # Errors
    /// If there is no such variable.
    pub fn set_number(&mut self, name: &str, value: f64) -> Result<()> {
        self.engine.set(name, &Tensor::from_values(DType::Fp64, &[], std::iter::once(value))?)?;
        self.rate_is_driven |= self.training.learning_rate.as_deref() == Some(name);
        self.scale.take_if(|_| self.training.loss_scale.as_deref() == Some(name));
        Ok(())
    }

    fn is_given_state(&self, name: &str) -> bool {
        self.persistables().any(|var| var.name == name) && !self.written_by_main().contains(name)
    }

    /// The data variables that evaluation needs in order to measure the program and compute `names`.
    pub(crate) fn evaluation_inputs(&mut self, names: &[String]) -> Vec<Input> {
        let names: Vec<String> = names.iter().chain(&self.program.loss).cloned().collect();
        self.inputs_behind(&names)
    }

    pub(super) fn inputs_behind(&mut self, names: &[String]) -> Vec<Input> {
        let read = inputs_of(&self.forward().behind(names));
        let is_needed =
            |input: &&Input| names.contains(&input.name) || read.iter().any(|it| it.name == input.name);
        self.inputs.iter().filter(is_needed).cloned().collect()
    }

    /// A step that also finds out, if it is skipped, which gradients are to blame.
    pub(crate) fn train_on(&mut self, batch: &Batch, next: NextFeed) -> Result<StepReport> {
        self.sized_for(batch, |session| session.advance_and_blame(batch, next))
    }

    fn advance_and_blame(&mut self, batch: &Batch, next: NextFeed) -> Result<StepReport> {
        let mut report = self.advance(batch, next)?;
        if report.skipped {
            // That needs memory of its own; a run that cannot spare it only goes without the names.
            let names = self.bad_gradients(batch, &report);
            let names = self.world().gather(&names.unwrap_or_default())?.into_iter().flatten();
            report.non_finite = names.collect::<IndexSet<_>>().into_iter().collect();
        }
        Ok(report)
    }

    /// One step and nothing else.
    pub(crate) fn advance(&mut self, batch: &Batch, next: NextFeed) -> Result<StepReport> {
        let plan = self.step_plan(batch.types())?;
        if let (None, Some(name)) = (self.scale, self.training.loss_scale.clone()) {
            self.scale = self.get(&name).ok().as_ref().map(mean);
        }
        // Another template's forward pass, between two steps, is no step.
        let counts = batch.template.is_none() || self.reported.updates;
        self.passes = if counts { 0 } else { self.passes + 1 };
        let values = self.run_before(&plan, self.step ^ self.passes.reverse_bits(), batch, next);
        self.spoiled = values.is_err();
        let values = values.map_err(|mut error| {
            let has_written = self.reported.updates && self.engine.bad_index().is_some();
            error.message += if has_written { ". The step has changed the state all the same" } else { "" };
            error
        })?;
        let value = |name: &str| self.reported.fetches.iter().position(|it| it == name).map(|at| &values[at]);
        let number = |name: &Option<String>| name.as_deref().and_then(value).map(mean);
        let fetched =
            self.reported.asked.iter().filter_map(|name| Some((name.clone(), value(name)?.clone())));
        let skipped = number(&self.training.found_infinite).is_some_and(|flag| flag != 0.0);
        let due = self.training.accumulation.as_ref().and_then(|it| value(&it.due)).map(mean);
        let mut report = StepReport {
            step: self.step,
            rows: batch.rows.len() * self.options.world.size,
            loss: number(&self.program.loss),
            loss_scale: number(&self.training.loss_scale),
            skipped,
            updated: self.reported.updates && !skipped && due.is_none_or(|due| due != 0.0),
            non_finite: Vec::new(),
            evaluation: None,
            lr: number(&self.training.learning_rate),
            grad_norm: number(&self.training.grad_norm)
                .filter(|_| !skipped && number(&self.reported.clips) != Some(0.0)),
            fetched: fetched.collect(),
            scale_used: self.scale,
        };
        self.pool(&mut report, self.training.rank_count().and_then(|name| value(name)).map(mean))?;
        if counts {
            self.scale = report.loss_scale;
            self.step += 1;
        }
        Ok(report)
    }

    pub(crate) fn step_plan(&mut self, feeds: FeedTypes) -> Result<Plan> {
        self.plan(Purpose::Step, feeds, self.reported.fetches.clone())
    }

    /// The plan for batches of these types, compiled on first use.
    pub(super) fn plan(&mut self, purpose: Purpose, feeds: FeedTypes, fetch: Vec<String>) -> Result<Plan> {
        let key = (purpose, feeds, fetch);
        if let Some((place, _, &plan)) = self.plans.get_full(&key) {
            self.plans.move_index(place, self.plans.len() - 1);
            return Ok(plan);
        }
        if self.plans.len() >= MOST_KEPT {
            self.plans.shift_remove_index(0).into_iter().for_each(|(_, plan)| self.engine.unload(plan.id));
        }
        let (_, feeds, fetch) = &key;
        let id = match purpose {
            Purpose::Step => self.engine.compile(&self.program.main, feeds, fetch)?,
            Purpose::Evaluate => {
                check_fetches(&self.forward().block, fetch)?;
                let block = self.forward().behind(fetch);
                self.engine.compile(&block, feeds, fetch)?
            }
            Purpose::Inspect => {
                let (block, flags) = self.inspection(fetch);
                self.engine.compile(&block, feeds, &flags)?
            }
        };
        let plan = Plan { id, fetches: fetch.len() };
        self.plans.insert(key, plan);
        Ok(plan)
    }

    /// Runs a plan with the random numbers of `step`, and returns what it fetches.
    pub(crate) fn run(&mut self, plan: &Plan, step: u64, batch: &Batch) -> Result<Vec<Tensor>> {
        self.run_before(plan, step, batch, &mut Vec::new)
    }

    fn run_before(&mut self, plan: &Plan, step: u64, batch: &Batch, next: NextFeed) -> Result<Vec<Tensor>> {
        let ran = self.engine.run_before(plan.id, self.key(step), &batch.feeds(), next);
        ran.map_err(|error| self.engine.bad_index().map_or(error, |bad| batch.blame(bad.clone())))?;
        (0..plan.fetches).map(|index| self.engine.fetched_tensor(plan.id, index)).collect()
    }

    pub(super) fn key(&self, step: u64) -> Keys {
        let shared = derive_key(Stream::Step.key(self.options.seed), step);
        Keys { own: derive_key(shared, self.options.world.rank as u64), shared }
    }

    pub(super) fn forward(&mut self) -> &Forward {
        self.forward.get_or_insert_with(|| {
            let mut block = forward_only(&self.program);
            let metrics = Metrics::of(&mut block, self.program.loss.as_deref(), &self.training.reduction);
            Forward { block, metrics }
        })
    }

    fn run_startup(&mut self) -> Result<()> {
        let plan = self.engine.compile(&self.program.startup, &BTreeMap::new(), &[])?;
        self.engine.run(plan, Stream::Startup.key(self.options.seed), &[])?;
        self.engine.unload(plan);
        Ok(())
    }
}

impl Program {
    /// Checks that a session could run every op that the loss, the outputs or the state depend on.
    /// A program that cannot run can still be rewritten.
    ///
    /// # Errors
    /// Lists the ops that cannot run in [`Error::faults`](crate::Error::faults).
    pub fn check_runnable(&self) -> Result<()> {
        self.needed_by_step(&[]).map(drop)
    }

    /// Also refuses the program if any of that cannot run.
    fn needed_by_step(&self, fetch: &[String]) -> Result<Needed> {
        let vars = || self.main.vars().chain(self.startup.vars());
        let state = || vars().filter(|var| var.is_persistable()).map(|var| var.name.as_str());
        let results = if self.loss.is_some() { self.outputs.clone() } else { results(self) };
        let results = results.iter().chain(&self.loss).chain(fetch).map(String::as_str);
        let (needed, mut obstacles) = (Needed::of(&self.main, state().chain(results)), Obstacles::default());
        obstacles.add("", &self.main, &needed);
        obstacles.add("startup", &self.startup, &Needed::of(&self.startup, state()));
        obstacles.refuse().map(|()| needed)
    }

    /// Drops the ops that cannot run, unless a step needs one.
    pub(super) fn make_runnable(&mut self, fetch: &[String]) -> Result<()> {
        let needed = self.needed_by_step(fetch)?;
        self.drop_obstacles(&needed);
        Ok(())
    }

    /// Drops the ops of main that cannot run and are not needed, so that nothing tries to look at their results.
    pub(crate) fn drop_obstacles(&mut self, needed: &Needed) {
        if !has_obstacles(&self.main, needed) {
            return;
        }
        let mut main = self.main.clone();
        if drop_obstacles(&mut main, needed) {
            let training = training_of(self);
            self.main = main;
            self.set_record(training);
        }
    }
}

/// What a program without a loss computes: its outputs, else the result of its last op.
pub(crate) fn results(program: &Program) -> Vec<String> {
    if !program.outputs.is_empty() {
        return program.outputs.clone();
    }
    let outputs = program.main.ops.last().map(|op| &op.outputs);
    let main = |outputs: &'_ Slots| {
        let usual = ["Out", "Loss", "Y"].into_iter().find_map(|slot| outputs.first(slot));
        usual.or_else(|| outputs.names().next()).map(str::to_owned)
    };
    Vec::from_iter(outputs.and_then(main))
}

/// The value of a tensor that is expected to hold one number.
pub(super) fn mean(tensor: &Tensor) -> f64 {
    tensor.values().sum::<f64>() / tensor.len() as f64
}

pub(super) fn inputs_of(block: &Block) -> Vec<Input> {
    let needs_full_batch = block.ops.iter().any(|op| op.is_from(Dialect::Onnx));
    let mut domains = domains(block);
    let input = |var: &Var| {
        Some(Input {
            domain: domains.remove(&var.name)?,
            name: var.name.clone(),
            ty: var.ty.clone()?,
            needs_full_batch,
        })
    };
    block.vars().filter_map(input).collect()
}

/// The condition of the innermost conditional block that writes `name`.
fn condition_of(block: &Block, name: &str) -> Option<String> {
    let writes = |op: &Op| op.blocks.is_empty() && op.outputs.names().any(|output| output == name);
    let owner = block.nested_ops().find(|op| op.blocks.iter().flat_map(|body| &body.ops).any(writes))?;
    owner.inputs.first("Cond").map(str::to_owned)
}

fn step_fetches<'a>(
    program: &'a Program,
    training: &'a Training,
    asked: impl Iterator<Item = &'a String>,
) -> Vec<String> {
    let Training { learning_rate, loss_scale, found_infinite, grad_norm, .. } = training;
    let reported =
        [&program.loss, loss_scale, found_infinite, learning_rate, grad_norm].into_iter().flatten();
    let due = training.accumulation.iter().map(|accumulation| &accumulation.due);
    reported
        .chain(due)
        .chain(training.rank_count())
        .chain(asked)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .cloned()
        .collect()
}

fn check_fetches(block: &Block, names: &[String]) -> Result<()> {
    let written = || block.nested_ops().flat_map(|op| op.outputs.names());
    for name in names {
        let lasts = block.var(name).is_some_and(|var| var.kind != VarKind::Temp);
        if !lasts && !written().any(|written| written == name) {
            let hint = suggest(name, block.vars().map(|var| var.name.as_str()).chain(written()));
            return Err(Error::program(format!(
                "cannot fetch `{name}`: the program does not compute it{hint}"
            )));
        }
    }
    Ok(())
}
