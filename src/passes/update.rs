//! Divides, accumulates and clips gradients, in that order, ahead of the program's own update.

use super::edit::{Editor, binary, fill, scale, unary};
use super::guard::make_conditional;
use super::{Pass, is_positive, parallel, phases, recover, require};
use crate::error::{Error, Result};
use crate::ir::{Accumulation, DType, Op, Program, Role, TensorType};
use crate::setting::setting;
use crate::verify::declare_temporaries;

/// The pass that prepares a training program's gradients for its optimizer.
///
/// Run it before [`super::Amp`], which then unscales and checks each step's gradients ahead of all this.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct UpdateRule {
    /// Divides every gradient by this.
    pub grad_divisor: Option<f64>,
    /// Updates once every this many steps, on the mean of their gradients.
    pub accumulate: Option<u32>,
    /// Shrinks the gradients, taken as one vector, to at most this length.
    pub clip_norm: Option<f64>,
}

impl UpdateRule {
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(limit) = self.clip_norm {
            require(
                is_positive(limit),
                "clip_norm",
                limit,
                "a finite number above 0; leave it out for no clipping",
            )?;
        }
        if let Some(divisor) = self.grad_divisor {
            require(
                is_positive(divisor) && is_positive(1.0 / divisor),
                "grad_divisor",
                divisor,
                "a finite number above 0",
            )?;
        }
        require(self.accumulate != Some(0), "accumulate", 0, "1 or more")
    }

    /// The settings that are given, for a message.
    fn named(&self) -> String {
        let given = [
            self.clip_norm.map(|_| "clip_norm"),
            self.accumulate.map(|_| "accumulate"),
            self.grad_divisor.map(|_| "grad_divisor"),
        ];
        Vec::from_iter(given.into_iter().flatten().map(setting)).join(" and ")
    }
}

impl Pass for UpdateRule {
    fn name(&self) -> &str {
        "update"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        self.check()?;
        if *self == Self::default() {
            return Ok(());
        }
        declare_temporaries(program)?;
        let mut training = recover::training_with_roles(program);
        if training.update_is_rewritten() {
            let fix = format!("give {} when rewriting the original", self.named());
            return Err(Error::program(format!(
                "the program is already rewritten for mixed precision; {fix}"
            )));
        }
        parallel::unfuse(program)?;
        let phases = phases::separate(program, &training)?;
        let gradients: Vec<String> = phases.gradients.into_iter().map(|gradient| gradient.name).collect();
        if gradients.is_empty() {
            return Err(Error::setting(format!(
                "{} can only work with an optimizer; add one with {}",
                self.named(),
                setting("optimizer")
            )));
        }
        let is_open = |name: &&String| program.main.ty(name).is_some_and(|ty| ty.dims().is_none());
        if let Some(name) = gradients.iter().find(is_open).filter(|_| self.accumulate > Some(1)) {
            return Err(Error::program(format!(
                "the update reads `{name}`, whose shape depends on the batch, so it cannot be accumulated; \
                 give the ops that turn it into a parameter's gradient the role backward"
            )));
        }
        let mut editor = Editor::new(program, Role::Optimize);
        let update = editor.program.main.ops.split_off(phases.update_start);
        if let Some(divisor) = self.grad_divisor {
            gradients.iter().for_each(|gradient| {
                editor.push(scale(gradient, 1.0 / divisor, 0.0).output("Out", gradient))
            });
        }
        let due = self
            .accumulate
            .filter(|&steps| steps > 1)
            .map(|steps| accumulate(&mut editor, &gradients, steps));
        if let Some(limit) = self.clip_norm {
            training.grad_norm = Some(clip(&mut editor, &gradients, limit));
        }
        editor.program.main.ops.extend(update);
        if let Some((start, accumulation)) = due {
            make_conditional(&mut editor, start, &accumulation.due);
            training.accumulation = Some(accumulation);
        }
        program.set_record(training);
        Ok(())
    }
}

/// Also returns where the ops start that run only when an update is due.
fn accumulate(editor: &mut Editor, gradients: &[String], steps: u32) -> (usize, Accumulation) {
    let mut sums = Vec::new();
    for gradient in gradients {
        let ty = editor.ty(gradient);
        let sum = editor.state(&format!("{gradient}.sum"), ty.with_dtype(ty.dtype.widened()), 0.0);
        let term = editor.converted(gradient, ty.dtype.widened());
        editor.push(binary("elementwise_add", &sum, &term).output("Out", &sum));
        sums.push(sum);
    }
    let counter_type = TensorType::new(DType::Int64, [1]);
    let counter = editor.state("accumulated_steps_0", counter_type.clone(), 0.0);
    editor.push(unary("increment", &counter).output("Out", &counter));
    let target = editor.constant("accumulation_steps", counter_type.clone(), steps.into());
    let due = editor.compute(
        "update_due",
        counter_type.with_dtype(DType::Bool),
        binary("greater_equal", &counter, &target),
    );

    let start = editor.program.main.ops.len();
    for (gradient, sum) in gradients.iter().zip(&sums) {
        let mean = editor.apply(&format!("{gradient}.mean"), scale(sum, 1.0 / f64::from(steps), 0.0));
        editor.copy(&mean, gradient);
        editor.push(fill(&editor.ty(sum), 0.0).output("Out", sum));
    }
    editor.push(fill(&counter_type, 0.0).output("Out", &counter));
    (start, Accumulation { sums, due, per_rank: false })
}

/// Returns the norm. The squares are summed in fp64, where no finite fp32 gradient overflows.
fn clip(editor: &mut Editor, gradients: &[String], limit: f64) -> String {
    let number = TensorType::new(DType::Fp64, [1]);
    let mut total = Op::new("sum");
    for gradient in gradients {
        let wide = editor.converted(gradient, DType::Fp64);
        total = total.input(
            "X",
            editor.compute(&format!("{gradient}.squares"), number.clone(), unary("squared_l2_norm", &wide)),
        );
    }
    let total = editor.apply("grad_squares", total);
    let norm = editor.apply("grad_norm", unary("sqrt", &total));
    let limit = editor.constant("clip_limit", number, limit);
    let larger = editor.apply("clip_divisor", binary("elementwise_max", &limit, &norm));
    let factor = editor.apply("clip_factor", binary("elementwise_div", &limit, &larger));
    let narrow = editor.converted(&factor, DType::Fp32);
    for gradient in gradients {
        let factor = if editor.ty(gradient).dtype == DType::Fp64 { &factor } else { &narrow };
        editor.push(unary("scale", gradient).input("ScaleTensor", factor).output("Out", gradient));
    }
    norm
}
