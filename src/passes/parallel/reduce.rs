//! Writes the ops that weight gradients, pack them into buckets, sum those over all ranks and unpack them.

use crate::collections::HashMap;

use super::gradients::Gradients;
use super::{Average, DataParallel, RANK_COUNT, RANK_SHARE, in_place};
use crate::error::{Error, Result, suggest};
use crate::ir::{Accumulation, Block, DType, Op, Program, Ranks, Role, TensorType, Training, Var, VarKind};
use crate::passes::edit::{Editor, binary, scale, unary};

/// `split` takes its sizes as 32-bit integers.
const MOST_BUCKET_BYTES: u64 = 1 << 31;

/// What gradients are multiplied by on either side of the sum.
#[derive(Default)]
struct Scaling {
    before: Option<Factor>,
    after: Option<Factor>,
    /// A bool that holds if this rank's gradients count for nothing.
    uncounted: Option<String>,
}

enum Factor {
    Number(f64),
    Variable(String),
}

struct Reducer<'a> {
    /// Its main block holds only the ops that have no place yet.
    editor: Editor<'a>,
    settings: &'a DataParallel,
    /// Each op with the index of the original op after which it runs.
    placed: Vec<(usize, Op)>,
    ranks: Ranks,
}

pub(super) fn insert(program: &mut Program, training: &Training, settings: &DataParallel) -> Result<Ranks> {
    let gradients = Gradients::of(program, training)?;
    let mut start = gradients.seed;
    if let Average::By(name) = &settings.average {
        start = start.max(counted_after(program, name, gradients.boundary)?);
    }

    let editor = Editor::new(program, Role::Backward);
    let mut model = std::mem::take(&mut editor.program.main.ops);
    let mut update = model.split_off(gradients.boundary);
    let (places, last_uses) = gradients.places(&model);
    let placed = places.into_iter().zip(model).collect();
    let mut reducer = Reducer { editor, settings, placed, ranks: Ranks::default() };
    let scaling = reducer.scaling(training.reduction.has_sum(), training.accumulation.is_some());
    reducer.place(start);
    match &training.accumulation {
        Some(accumulation) => reducer.once_an_update(&gradients, scaling, accumulation, &mut update),
        None => reducer.every_step(&gradients, &scaling, &last_uses, start),
    }
    reducer.place(gradients.boundary);
    reducer.placed.sort_by_key(|(place, _)| *place);
    reducer.editor.program.main.ops = reducer.placed.into_iter().map(|(_, op)| op).chain(update).collect();
    Ok(reducer.ranks)
}

/// The op after which the variable to average by has its value.
fn counted_after(program: &Program, name: &str, boundary: usize) -> Result<usize> {
    let writes = |op: &Op| op.outputs.names().any(|output| output == name);
    let var = program.main.var(name).filter(|var| var.ty.is_some());
    let given = var.filter(|var| var.kind != VarKind::Temp).map(|_| 0);
    let written = var.and_then(|_| program.main.ops[..boundary].iter().rposition(writes));
    written.or(given).ok_or_else(|| {
        let hint = suggest(name, program.main.vars().map(|var| var.name.as_str()));
        Error::program(format!(
            "cannot average by `{name}`: it is no tensor of the forward pass (`show` lists them){hint}"
        ))
    })
}

fn one(dtype: DType) -> TensorType {
    TensorType::new(dtype, [1])
}

impl Reducer<'_> {
    fn place(&mut self, place: usize) {
        self.placed.extend(self.editor.program.main.ops.drain(..).map(|op| (place, op)));
    }

    fn share(&mut self) -> Factor {
        let value = 1.0 / self.settings.world_size as f64;
        let declare = || self.editor.constant(RANK_SHARE, one(DType::Fp32), value);
        Factor::Variable(self.ranks.share.get_or_insert_with(declare).clone())
    }

    /// Accumulated sums are divided first, so that those of all ranks add up to the sums of a single process.
    fn scaling(&mut self, loss_is_sum: bool, accumulates: bool) -> Scaling {
        let DataParallel { world_size, divide_before, .. } = *self.settings;
        match &self.settings.average {
            Average::World if divide_before || accumulates => {
                Scaling { before: Some(self.share()), ..Scaling::default() }
            }
            Average::World => Scaling { after: Some(self.share()), ..Scaling::default() },
            Average::By(name) => self.by_count(name, loss_is_sum),
            Average::None if divide_before => Scaling {
                before: Some(Factor::Number(1.0 / world_size as f64)),
                after: Some(Factor::Number(world_size as f64)),
                uncounted: None,
            },
            Average::None => Scaling::default(),
        }
    }

    fn by_count(&mut self, name: &str, loss_is_sum: bool) -> Scaling {
        let (editor, number) = (&mut self.editor, one(DType::Fp32));
        let elements = editor.converted(name, DType::Fp32);
        let sum = unary("reduce_sum", &elements).attr("reduce_all", true);
        let sum = editor.compute("data_parallel.sum", TensorType::new(DType::Fp32, []), sum);
        let count =
            editor.compute(RANK_COUNT, number.clone(), unary("reshape2", &sum).attr("shape", vec![1]));
        let total = editor.apply("data_parallel.total", unary("assign", &count));
        editor.push(in_place("c_allreduce_sum", &total));
        let part = if loss_is_sum {
            editor.constant("data_parallel.one", number.clone(), 1.0)
        } else {
            count.clone()
        };
        let weight = editor.apply("data_parallel.weight", binary("elementwise_div", &part, &total));
        let zero = editor.constant("data_parallel.zero", number, 0.0);
        let uncounted =
            editor.compute("data_parallel.uncounted", one(DType::Bool), binary("equal", &count, &zero));
        self.ranks.count = Some(count);
        Scaling { before: Some(Factor::Variable(weight)), after: None, uncounted: Some(uncounted) }
    }

    /// Each bucket leaves as soon as its last gradient is there, and all are unpacked at the end.
    fn every_step(
        &mut self,
        gradients: &Gradients,
        scaling: &Scaling,
        last_uses: &HashMap<String, usize>,
        start: usize,
    ) {
        let mut names = gradients.varying.clone();
        let ready = |name: &String| last_uses.get(name).copied().unwrap_or(0);
        names.sort_by_key(ready);
        let mut sums = Vec::new();
        for bucket in self.buckets(&names) {
            sums.push((bucket, self.send(bucket, scaling)));
            self.place(bucket.iter().map(ready).fold(start, usize::max));
        }
        sums.iter().for_each(|(bucket, sum)| self.receive(bucket, sum, scaling));
    }

    /// Each step only weights its gradients. The block that updates first sums what the ranks have accumulated.
    fn once_an_update(
        &mut self,
        gradients: &Gradients,
        scaling: Scaling,
        found: &Accumulation,
        update: &mut [Op],
    ) {
        let (each_step, around_sum) = match self.settings.average {
            Average::None => (Scaling::default(), scaling),
            _ => (scaling, Scaling::default()),
        };
        for gradient in &gradients.varying {
            let weighted = self.weighted(gradient, &each_step);
            self.put_back(&weighted, gradient);
        }
        for gradient in &gradients.alike {
            let share = self.share();
            self.editor.push(multiply(gradient, &share).output("Out", gradient));
        }
        self.place(gradients.boundary);

        let declared = self.editor.program.main.vars().len();
        self.editor.role = Role::Optimize;
        let buckets = self.buckets(&found.sums);
        let sums: Vec<String> = buckets.iter().map(|bucket| self.send(bucket, &around_sum)).collect();
        buckets.iter().zip(&sums).for_each(|(bucket, sum)| self.receive(bucket, sum, &around_sum));
        let main = &mut self.editor.program.main;
        let mut ops = std::mem::take(&mut main.ops);
        let mut temporaries: Vec<Var> = main.vars().skip(declared).cloned().collect();
        let mut position = 0..;
        main.retain_vars(|_| position.next() < Some(declared));
        let mut prepend = |op: &mut Op| {
            if let Some(body) = op.blocks.first_mut().filter(|_| op.inputs.first("Cond") == Some(&found.due))
            {
                temporaries.drain(..).for_each(|var| body.declare(var));
                body.ops.splice(..0, ops.drain(..));
            }
        };
        update.iter_mut().for_each(|op| op.visit_mut(&mut prepend));
    }

    fn wire_dtype(&self, name: &str) -> DType {
        match (self.editor.ty(name).dtype, self.settings.reduce_dtype) {
            (DType::Fp64, DType::Fp32) => DType::Fp64,
            (_, dtype) => dtype,
        }
    }

    /// Runs of neighbours that travel in one dtype and together fit a bucket.
    fn buckets<'n>(&self, names: &'n [String]) -> Vec<&'n [String]> {
        let limit = self.settings.bucket_bytes.min(MOST_BUCKET_BYTES);
        let bytes = |name: &str| {
            let ty = self.editor.ty(name);
            let elements = ty.dims().map(|_| ty.elements_given(0)).filter(|&elements| elements > 0);
            elements.unwrap_or(u64::MAX).saturating_mul(self.wire_dtype(name).size() as u64)
        };
        let (mut buckets, mut first, mut filled) = (Vec::new(), 0, 0u64);
        for (index, name) in names.iter().enumerate() {
            filled = filled.saturating_add(bytes(name));
            if index > first && (filled > limit || self.wire_dtype(name) != self.wire_dtype(&names[first])) {
                buckets.push(&names[first..index]);
                (first, filled) = (index, bytes(name));
            }
        }
        buckets.extend(Some(&names[first..]).filter(|rest| !rest.is_empty()));
        buckets
    }

    /// This rank's term of the sum, in fp32 or wider.
    fn weighted(&mut self, gradient: &str, scaling: &Scaling) -> String {
        let editor = &mut self.editor;
        let wide = editor.converted(gradient, editor.ty(gradient).dtype.widened());
        let Some(factor) = &scaling.before else { return wide };
        let weighted = editor.apply(&format!("{gradient}.weighted"), multiply(&wide, factor));
        if let Some(uncounted) = &scaling.uncounted {
            // Multiplying by 0 would keep the NaN of a mean over nothing.
            let mut body = Block::default();
            body.ops.push(unary("fill_any_like", &weighted).output("Out", &weighted).with_role(editor.role));
            let mut clear =
                Op::new("conditional_block").input("Cond", uncounted).attr("is_scalar_condition", true);
            clear.blocks.push(body);
            clear.list_outer_variables();
            editor.push(clear);
        }
        weighted
    }

    /// Starts a bucket's all-reduce, and returns the variable that it sums in place.
    fn send(&mut self, bucket: &[String], scaling: &Scaling) -> String {
        let dtype = self.wire_dtype(&bucket[0]);
        let mut terms = Vec::new();
        for gradient in bucket {
            let weighted = self.weighted(gradient, scaling);
            terms.push(self.editor.converted(&weighted, dtype));
        }
        let sum = if let [only] = &terms[..] {
            only.clone()
        } else {
            let (mut join, mut total) = (Op::new("concat"), 0);
            for term in &terms {
                let len = self.len(term);
                join = join.input("X", self.reshaped(term, &[len]));
                total += len;
            }
            self.editor.compute("data_parallel.bucket", TensorType::new(dtype, [total]), join)
        };
        self.editor.push(in_place("c_allreduce_sum", &sum));
        sum
    }

    /// Gives each gradient its part of a bucket's sum.
    fn receive(&mut self, bucket: &[String], sum: &str, scaling: &Scaling) {
        let mut parts = vec![sum.to_owned()];
        if bucket.len() > 1 {
            let dtype = self.editor.ty(sum).dtype;
            let sizes: Vec<i64> = bucket.iter().map(|gradient| self.len(gradient)).collect();
            let part = |(gradient, &len): (&String, &i64)| {
                self.editor.temp(&format!("{gradient}.reduced"), TensorType::new(dtype, [len]))
            };
            parts = bucket.iter().zip(&sizes).map(part).collect();
            let mut split = unary("split", sum).attr("sections", narrow(&sizes));
            split.outputs.set("Out", &parts);
            self.editor.push(split);
        }
        for (gradient, part) in bucket.iter().zip(&parts) {
            let ty = self.editor.ty(gradient);
            let shaped = self.reshaped(part, &ty.shape);
            let mut value = self.editor.converted(&shaped, ty.dtype.widened());
            if let Some(factor) = &scaling.after {
                value = self.editor.apply(&format!("{gradient}.mean"), multiply(&value, factor));
            }
            self.put_back(&value, gradient);
        }
    }

    /// Makes `gradient` hold `value`, with no copy if the last op can write there instead.
    fn put_back(&mut self, value: &str, gradient: &str) {
        let is_alike = self.editor.ty(value) == self.editor.ty(gradient);
        let last = self.editor.program.main.ops.last_mut();
        let writer = last.filter(|op| matches!(op.kind.as_str(), "scale" | "cast" | "reshape2"));
        match writer.filter(|op| is_alike && op.outputs.first("Out") == Some(value)) {
            _ if value == gradient => {}
            Some(op) => op.outputs.set("Out", [gradient]),
            None => self.editor.copy(value, gradient),
        }
    }

    fn len(&self, name: &str) -> i64 {
        self.editor.ty(name).elements_given(0) as i64
    }

    fn reshaped(&mut self, name: &str, shape: &[i64]) -> String {
        let ty = self.editor.ty(name);
        if ty.shape == shape {
            return name.to_owned();
        }
        let op = unary("reshape2", name).attr("shape", narrow(shape));
        self.editor.compute(&format!("{name}.reshaped"), TensorType::new(ty.dtype, shape), op)
    }
}

/// Sizes within a bucket, as Paddle's attributes hold them.
fn narrow(sizes: &[i64]) -> Vec<i32> {
    sizes.iter().map(|&size| size as i32).collect()
}

/// `x` times the factor, lacking its output.
fn multiply(x: &str, factor: &Factor) -> Op {
    match factor {
        Factor::Number(number) => scale(x, *number, 0.0),
        Factor::Variable(name) => unary("scale", x).input("ScaleTensor", name),
    }
}
