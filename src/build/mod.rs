//! Builds programs from Rust. [`Builder`] and [`Value`] are the public face; a [`Draft`] does the work.

mod attention;
mod draft;
mod init;
mod layers;
mod loss;
mod value;

use std::cell::RefCell;
use std::fmt;

use wildmatch::WildMatch;

pub(crate) use draft::Draft;
pub use init::Init;
pub use layers::Conv2d;
pub use value::Value;

use crate::error::{Error, Result, suggest};
use crate::ir::{DType, Op, Program, TensorType, VarKind};
use crate::ops::OpResult;
use crate::verify::verify;

/// Builds a forward pass and the startup program that initialises it.
///
/// Nothing fails until [`Builder::finish`], which reports the first mistake and the layer that made it.
///
/// ```
/// use halfpass::{Builder, DType};
///
/// let net = Builder::new();
/// let x = net.data("x", DType::Fp32, &[-1, 64]);
/// let label = net.data("label", DType::Int64, &[-1]);
/// let logits = x.linear("hidden", 32).relu().linear("classes", 10);
/// net.output(logits);
/// net.loss(logits.cross_entropy(label, None));
/// assert_eq!(net.finish()?.params().count(), 4);
/// # Ok::<(), halfpass::Error>(())
/// ```
#[derive(Default)]
pub struct Builder {
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    draft: Draft,
    /// The variable of each [`Value`]; empty for those made after a mistake.
    values: Vec<String>,
    mistake: Option<Error>,
}

impl Builder {
    /// A builder of an empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares an input that each step is fed. An axis of size -1 takes its size from the data.
    pub fn data(&self, name: &str, dtype: DType, shape: &[i64]) -> Value<'_> {
        self.step(&format!("data `{name}`"), [], |draft, []| draft.data(name, TensorType::new(dtype, shape)))
    }

    /// Declares a parameter. A layer that would make one of this name uses this one instead.
    pub fn param(&self, name: &str, dtype: DType, shape: &[usize], init: Init) -> Value<'_> {
        self.step(&format!("param `{name}`"), [], |draft, []| {
            if draft.program.main.var(name).is_some() {
                return Err("the name is taken; declare it before any layer does, and reuse the value".into());
            }
            draft.param(name, TensorType::new(dtype, draft::signed(shape)?), init)
        })
    }

    /// The variable of that name, such as a layer's `NAME.weight` or an output of [`Builder::op`].
    pub fn get(&self, name: &str) -> Value<'_> {
        self.step("get", [], |draft, []| draft.ty(name).map(|_| name.to_owned()))
    }

    /// Appends any built-in or registered op. The types of its outputs are inferred.
    ///
    /// An output may name an existing variable, which is then overwritten.
    pub fn op(&self, op: Op) {
        self.step(&format!("op `{}`", op.kind), [], |draft, []| {
            draft.reserve_outputs(&op)?;
            draft.push(op).map(|()| String::new())
        });
    }

    /// Leaves the parameters declared so far untrained if they match `pattern`; `*` and `?` are wildcards.
    pub fn freeze(&self, pattern: &str) {
        self.step("freeze", [], |draft, []| {
            let (glob, Program { main, startup, .. }) = (WildMatch::new(pattern), &mut draft.program);
            let params = || main.vars().filter(|var| var.kind == VarKind::Param);
            let matched: Vec<_> = params().filter(|var| glob.matches(&var.name)).cloned().collect();
            if matched.is_empty() {
                let hint = suggest(pattern, params().map(|var| var.name.as_str()));
                return Err(format!("`{pattern}` matches no parameter declared so far{hint}"));
            }
            for mut var in matched {
                var.stop_gradient = true;
                startup.declare(var.clone());
                main.declare(var);
            }
            Ok(String::new())
        });
    }

    /// Adds a value to the program's outputs.
    pub fn output(&self, value: Value<'_>) {
        self.step("output", [value], |draft, [name]| {
            draft.program.outputs.push(name.to_owned());
            Ok(String::new())
        });
    }

    /// Makes a value the program's loss.
    pub fn loss(&self, value: Value<'_>) {
        self.step("loss", [value], |draft, [name]| {
            let ty = draft.floating(name)?;
            if ty.shape.iter().any(|&size| size != 1) {
                return Err(format!("`{name}` is {ty}, but a loss is one number; take its mean"));
            }
            draft.program.loss = Some(name.to_owned());
            Ok(String::new())
        });
    }

    /// The verified program.
    ///
    /// # Errors
    /// The first mistake made while building, such as a layer given an input of the wrong shape.
    pub fn finish(self) -> Result<Program> {
        let State { draft, mistake, .. } = self.state.into_inner();
        mistake.map_or(Ok(()), Err)?;
        verify(&draft.program)?;
        Ok(draft.program)
    }

    /// Runs `edit` on the variables of `inputs`, unless a mistake has been made, and wraps the one it returns.
    fn step<const N: usize>(
        &self,
        what: &str,
        inputs: [Value<'_>; N],
        edit: impl FnOnce(&mut Draft, [&str; N]) -> OpResult<String>,
    ) -> Value<'_> {
        let State { draft, values, mistake } = &mut *self.state.borrow_mut();
        let result = if mistake.is_some() {
            Ok(String::new())
        } else if inputs.iter().all(|input| std::ptr::eq(input.builder, self)) {
            edit(draft, inputs.map(|input| values[input.index].as_str()))
        } else {
            Err("one of its inputs belongs to another builder".to_owned())
        };
        values.push(result.unwrap_or_else(|message| {
            *mistake = Some(Error::program(message).context(what));
            String::new()
        }));
        Value { builder: self, index: values.len() - 1 }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.state.borrow().draft.program)
    }
}
