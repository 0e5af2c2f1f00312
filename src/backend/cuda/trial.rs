//! Holds each plan of a library against our own kernel before a step may use it.
//!
//! The very plan runs once, in temporary memory, on inputs whose sums are exact in fp32. So whatever its order of
//! summation, it must give the bits that our kernel gives for a sample of the results, and leave none unwritten.

use std::fmt::Display;
use std::hash::Hash;

use indexmap::IndexMap;

use super::Cuda;
use super::driver::{Memory, Module, check};
use super::lower::element;
use super::sys;
use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::ir::{DType, NarrowFormat};
use crate::kernel::scalar::random;

const SAMPLES: usize = 256;
const THREADS: usize = 256;
const WARP: usize = 32;

/// A library that computes one tensor from two others, as sums of products.
pub(super) trait Library {
    /// All that a plan depends on.
    type Problem: Clone + Eq + Hash + Display;
    type Plan;

    /// Its name in `HALFPASS_CUDA_OFF`.
    const FAST_PATH: &str;

    fn title(&self) -> String;

    /// The plan, and the bytes of workspace that it needs.
    fn plan(&self, problem: &Self::Problem) -> Result<(Self::Plan, usize)>;

    fn trial(problem: &Self::Problem) -> Trial;

    /// `pointers` are those of the tensors, the workspace and the scalars.
    fn enqueue(&self, plan: &Self::Plan, pointers: &[u64]) -> Result<()>;

    fn discard(&self, plan: Self::Plan);
}

/// A problem's tensors, and our own way to compute an element of its result.
pub(super) struct Trial {
    /// They are dense.
    pub tensors: [(Element, Vec<usize>); 3],
    /// Which of them is the result.
    pub written: usize,
    /// Numbers that the library reads from the device.
    pub scalars: Vec<f32>,
    /// The source of `reference`, a type such as `compare` in `trial.cu` describes.
    pub file: &'static str,
    pub reference: &'static str,
    pub numbers: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Element {
    Float(DType),
    Code(NarrowFormat),
}

impl Element {
    fn size(self) -> usize {
        if let Self::Float(dtype) = self { dtype.size() } else { 1 }
    }

    fn name(self) -> String {
        match self {
            Self::Float(dtype) => element(dtype).to_owned(),
            Self::Code(format) => format!("Code<{format}>"),
        }
    }
}

/// A library, with its plan and workspace for each problem that it has passed, and nothing for each that it failed.
pub(super) struct Vetted<L: Library> {
    plans: HashMap<L::Problem, Option<(L::Plan, usize)>>,
    /// It is slow to load, so it waits for its first problem. Then it may turn out to be missing.
    library: Option<Option<L>>,
}

impl<L: Library> Default for Vetted<L> {
    fn default() -> Self {
        Self { plans: HashMap::default(), library: None }
    }
}

impl<L: Library> Vetted<L> {
    pub fn enqueue(&self, problem: &L::Problem, pointers: &[u64]) -> Result<()> {
        let (Some(Some(library)), Some(Some((plan, _)))) = (&self.library, self.plans.get(problem)) else {
            unreachable!("only a problem that passed is launched")
        };
        library.enqueue(plan, pointers)
    }
}

impl<L: Library> Drop for Vetted<L> {
    fn drop(&mut self) {
        if let Some(Some(library)) = &self.library {
            self.plans.drain().filter_map(|(_, plan)| plan).for_each(|(plan, _)| library.discard(plan));
        }
    }
}

impl Cuda {
    /// Tries the problems that are new, and returns the workspace of each that has passed. The others get a note.
    ///
    /// `place` is where the device keeps the library, and `work` names what it does.
    pub(super) fn vet<L: Library>(
        &mut self,
        place: fn(&mut Self) -> &mut Vetted<L>,
        open: impl FnOnce(&Self) -> Result<L>,
        work: &str,
        problems: &[L::Problem],
    ) -> Result<HashMap<L::Problem, usize>> {
        if problems.is_empty() {
            return Ok(HashMap::default());
        }
        let mut vetted = std::mem::take(place(self));
        let library = vetted.library.get_or_insert_with(|| {
            open(self)
                .map_err(|error| self.notes.push(format!("{work} run on halfpass's own kernels: {error}")))
                .ok()
        });
        let passed = library.as_ref().map(|library| self.try_all(library, &mut vetted.plans, problems));
        *place(self) = vetted;
        passed.transpose().map(Option::unwrap_or_default)
    }

    fn try_all<L: Library>(
        &mut self,
        library: &L,
        plans: &mut HashMap<L::Problem, Option<(L::Plan, usize)>>,
        problems: &[L::Problem],
    ) -> Result<HashMap<L::Problem, usize>> {
        let (mut modules, mut failures) = (HashMap::default(), IndexMap::<String, Vec<_>>::new());
        for problem in problems {
            if plans.contains_key(problem) {
                continue;
            }
            // An earlier fault is not the library's.
            self.stream.synchronize()?;
            let outcome = library.plan(problem).and_then(|(plan, workspace)| {
                let enqueue = |pointers: &[u64]| library.enqueue(&plan, pointers);
                match self.try_out(&L::trial(problem), workspace, &mut modules, enqueue) {
                    Ok(()) => Ok((plan, workspace)),
                    Err(error) => {
                        library.discard(plan);
                        Err(error)
                    }
                }
            });
            let plan = outcome.map_err(|error| failures.entry(error.to_string()).or_default().push(problem));
            plans.insert(problem.clone(), plan.ok());
            // After a fault the GPU runs nothing more, so there is no falling back.
            self.stream.synchronize().map_err(|error| {
                let (title, switch) = (library.title(), L::FAST_PATH);
                Error::device(format!("{title} on {problem}: {error}; set HALFPASS_CUDA_OFF={switch}"))
            })?;
        }
        for (reason, problems) in failures {
            let others =
                if problems.len() > 1 { format!(" and {} more", problems.len() - 1) } else { String::new() };
            let (title, first) = (library.title(), problems[0]);
            self.notes.push(format!("halfpass's own kernels replace {title} for {first}{others}: {reason}"));
        }
        let passed =
            problems.iter().filter_map(|problem| Some((problem.clone(), plans[problem].as_ref()?.1)));
        Ok(passed.collect())
    }

    /// An error says why the plan may not be used. `modules` keeps the kernels, by their source.
    fn try_out(
        &mut self,
        trial: &Trial,
        workspace_bytes: usize,
        modules: &mut HashMap<String, Module>,
        enqueue: impl Fn(&[u64]) -> Result<()>,
    ) -> Result<()> {
        let source = trial.source();
        if !modules.contains_key(&source) {
            modules.insert(source.clone(), self.compile(&source)?);
        }
        let lens = trial.tensors.each_ref().map(|(_, shape)| shape.iter().product::<usize>());
        let places = sample(&trial.tensors[trial.written].1);
        // One for each place, and the last for the whole result.
        let mut faults = vec![0; places.len() + 1];
        let [a, b, c] = [0, 1, 2].map(|index| lens[index] * trial.tensors[index].0.size());
        // Libraries want each at a multiple of 16 bytes.
        let scalars = Vec::from_iter(trial.scalars.iter().map(|&scalar| [scalar; 4]));
        let sizes =
            [a, b, c, workspace_bytes, size_of_val(&places[..]), faults.len(), size_of_val(&scalars[..])];
        let memory =
            sizes.iter().map(|&bytes| Memory::new(&self.context, bytes)).collect::<Result<Vec<_>>>()?;
        let [a, b, c, workspace, at_places, at_faults, at_scalars] =
            std::array::from_fn(|index| memory[index].pointer());
        let pointers = Vec::from_iter(
            [a, b, c, workspace].into_iter().chain((at_scalars..).step_by(16).take(scalars.len())),
        );

        let mut run = || {
            self.staging.upload(&self.stream, at_places, bytemuck::cast_slice(&places))?;
            self.staging.upload(&self.stream, at_faults, &faults)?;
            if !scalars.is_empty() {
                self.staging.upload(&self.stream, at_scalars, bytemuck::cast_slice(&scalars))?;
            }
            let launch = |name: &str, threads: usize, block: usize, arguments: &[u64]| {
                let (function, blocks) = (modules[&source].function(name)?, threads.div_ceil(block));
                // SAFETY: `modules` outlives the wait below, and `Trial::source` gives each kernel these arguments.
                unsafe { self.stream.launch(function, blocks as u32, block as u32, arguments) }
            };
            for index in (0..3).filter(|&index| index != trial.written) {
                let arguments = [memory[index].pointer(), lens[index] as u64];
                launch(&format!("trial_generate_{index}"), lens[index], THREADS, &arguments)?;
            }
            for unwritten in
                [&memory[trial.written], &memory[3]].into_iter().filter(|memory| memory.len() > 0)
            {
                // SAFETY: it fills one allocation, with bits that are a NaN in every type.
                let status = unsafe {
                    sys::cuMemsetD8Async(unwritten.pointer(), 0xff, unwritten.len(), self.stream.handle())
                };
                check(status, "fill memory")?;
            }
            // The first run may load kernels.
            let no_capture = self.context.exclusive();
            enqueue(&pointers)?;
            drop(no_capture);
            if self.paths.graphs {
                self.stream.capture(|| enqueue(&pointers))?;
            }
            let (result, len) = (memory[trial.written].pointer(), lens[trial.written]);
            let scan = [result, len as u64, at_faults + places.len() as u64];
            launch(&format!("trial_scan_{}", trial.written), len, THREADS, &scan)?;
            let mut arguments = vec![a, b, c, trial.written as u64, at_places, at_faults];
            arguments.extend(trial.numbers.iter().map(|&number| number as u64));
            launch("trial_compare", places.len() * WARP, WARP, &arguments)?;
            self.staging.download(&self.stream, vec![(at_faults, &mut faults)])
        };
        let outcome = run();
        self.settle();
        outcome?;
        match faults.iter().rposition(|&fault| fault != 0) {
            None => Ok(()),
            Some(last) if last == places.len() => Err(Error::device("in a trial, it left results unwritten")),
            Some(_) => Err(Error::device("in a trial, it gave wrong results")),
        }
    }
}

impl Trial {
    /// Sizes are arguments, so that all problems of a kind share one compile.
    fn source(&self) -> String {
        let kernel = |name: &str, arguments: usize, function: &str| {
            format!(
                "extern \"C\" __global__ void trial_{name}(Arguments<{arguments}> given) {{ {function}(given.at); }}\n"
            )
        };
        let (prelude, loops) = (include_str!("kernels/prelude.cu"), include_str!("kernels/loops.cu"));
        let mut source = [prelude, loops, self.file, include_str!("kernels/trial.cu")].join("\n");
        let types = self.tensors.each_ref().map(|(element, _)| element.name());
        for (index, ty) in types.iter().enumerate() {
            source += &kernel(&format!("generate_{index}"), 2, &format!("generate<{ty}, {index}>"));
            source += &kernel(&format!("scan_{index}"), 3, &format!("scan<{ty}>"));
        }
        let compare = format!("compare<{}, {}>", self.reference, types.join(", "));
        source + &kernel("compare", 6 + self.numbers.len(), &compare)
    }
}

/// The places of all elements of a small tensor. Of a large one they are its corners, then random elements, whose
/// coordinates lie on an edge one time in four.
fn sample(shape: &[usize]) -> Vec<u64> {
    let len: usize = shape.iter().product();
    if len <= SAMPLES {
        return (0..len as u64).collect();
    }
    let place = |sample: usize| {
        shape.iter().enumerate().fold(0, |place, (axis, &size)| {
            let [edge, along] = [0, 1].map(|seed| f64::from(random(seed, axis as u32, sample as u64)));
            let coordinate = if sample >> shape.len() == 0 {
                (sample >> axis & 1) * (size - 1)
            } else if edge < 0.25 {
                usize::from(along < 0.5) * (size - 1)
            } else {
                (along * size as f64) as usize
            };
            place * size + coordinate
        })
    };
    (0..SAMPLES).map(|sample| place(sample) as u64).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_has_every_corner_and_spreads_along_every_axis() {
        assert_eq!(sample(&[2, 3]), [0, 1, 2, 3, 4, 5]);
        let shape = [1000, 224, 224, 128];
        let coordinates = |place: &u64| {
            let strides = [224 * 224 * 128, 224 * 128, 128, 1];
            [0, 1, 2, 3].map(|axis| *place as usize / strides[axis] % shape[axis])
        };
        let points = Vec::from_iter(sample(&shape).iter().map(coordinates));
        for corner in 0..16 {
            assert!(points.contains(&[0, 1, 2, 3].map(|axis| (corner >> axis & 1) * (shape[axis] - 1))));
        }
        for (axis, eighth) in (0..4).flat_map(|axis| (0..8).map(move |eighth| (axis, eighth))) {
            assert!(points.iter().filter(|point| point[axis] * 8 / shape[axis] == eighth).count() >= 8);
        }
    }
}
