//! What a recipe below 16 bits costs, and which layer is to blame if that is too much.

use indexmap::IndexSet;

use super::cause::Cause;
use super::findings::Finding;
use super::judged::Measure;
use super::measure::{Auditor, Examination};
use super::measurement::Measurement;
use super::model::{Model, Rewrite};
use super::report::{Report, figure, percent};
use super::survey::{Loss, Spread, Surveyed};
use crate::collections::HashMap;
use crate::error::Result;
use crate::ir::{Factor, NarrowFormat, Product, Recipe};
use crate::passes::{Amp, Policy, Target};
use crate::setting::{setting, setting_at};
use crate::text;

/// How many layers are tried in half precision, one at a time, to see which is at fault.
const SUSPECTS: usize = 4;
/// An outlier has done harm if this share of the tensor has lost digits or become zero.
const CRUSHED: f64 = 0.25;

impl Amp {
    /// The same mode with no product narrow. It is still judged by the recipe's tolerance.
    pub(super) fn all_wide(&self) -> Self {
        let mut amp = self.clone();
        amp.keep.half.extend(Product::ALL.map(|product| format!("{}:*", product.name())));
        amp
    }
}

impl Surveyed {
    /// Grows with the harm that it is likely to do. An error may hide beside an outlier's own large result, so the
    /// elements that lose their digits count too.
    pub(super) fn suspicion(&self) -> f64 {
        self.error() + self.operands.iter().map(Loss::crushed).fold(0.0, f64::max)
    }

    /// The operand that loses the most.
    fn worst_operand(&self) -> &Loss {
        &self.operands[usize::from(self.operands[1].crushed() > self.operands[0].crushed())]
    }

    /// The row or channel that stands out most in an operand, with the word for it.
    fn outlier<'a>(&self, loss: &'a Loss) -> (&'static str, &'a Spread) {
        let (rows, inputs, outputs) = ("row", "input channel", "output channel");
        let summed = match self.product {
            Product::Forward => inputs,
            Product::InputGrad => outputs,
            Product::WeightGrad => rows,
        };
        let axes = match loss.factor {
            Factor::Input => [rows, inputs],
            Factor::Weight => [inputs, outputs],
            Factor::Gradient => [rows, outputs],
        };
        match loss.spreads.each_ref() {
            [across, along] if along.ratio() >= across.ratio() => (summed, along),
            [across, _] => (axes[usize::from(axes[0] == summed)], across),
        }
    }

    /// The operand whose scale an outlier has taken, if there is one.
    fn spoilt_operand(&self) -> Option<&Loss> {
        let is_spoilt = |loss: &&Loss| {
            let least = if loss.format == NarrowFormat::E2M1 { 16.0 } else { 64.0 };
            loss.crushed() >= CRUSHED && self.outlier(loss).1.ratio() >= least
        };
        self.operands.iter().filter(is_spoilt).max_by(|a, b| a.crushed().total_cmp(&b.crushed()))
    }

    pub(super) fn operand_name(&self, model: &Model, rewrite: &Rewrite, factor: Factor) -> String {
        let (decision, factors) = (&rewrite.report.decisions[self.op], model.nodes[self.op].op.factors());
        let weight = decision.layer.as_ref().map_or(1, |layer| layer.recipe.weight);
        match factor {
            Factor::Input => factors.map_or("", |names| names[1 - weight]).to_owned(),
            Factor::Weight => factors.map_or("", |names| names[weight]).to_owned(),
            Factor::Gradient => crate::ir::grad_name(&decision.output),
        }
    }
}

impl Loss {
    fn crushed(&self) -> f64 {
        self.flushed() + self.subnormal() / 2.0
    }
}

/// A pattern for one layer: its module if that says the same, since a module outlasts a new export.
pub(super) fn layer_pattern(model: &Model, rewrite: &Rewrite, op: usize) -> String {
    let (report, ops) = (&rewrite.report, Vec::from_iter(model.nodes.iter().map(|node| &node.op)));
    let changes_no_other = |pattern: &String| {
        let decisions = Policy::select(pattern, &ops)
            .into_iter()
            .filter(|&other| other != op)
            .map(|it| &report.decisions[it]);
        decisions
            .into_iter()
            .all(|it| it.layer.is_none() && it.precision.is_none_or(|dtype| dtype == report.dtype))
    };
    let module = ops[op].module().map(|path| format!("{}{path}", Policy::MODULE)).filter(changes_no_other);
    module.or(report.decisions[op].node.clone()).unwrap_or(report.decisions[op].output.clone())
}

impl Auditor<'_> {
    /// `amp` with the fixed scales of an ONNX file, if it is for one, as the present batches give them.
    pub(super) fn calibrated(&mut self, amp: &Amp) -> Result<Amp> {
        let mut amp = amp.clone();
        if amp.recipe.is_none() || amp.target != Target::Onnx {
            return Ok(amp);
        }
        let (report, model) = (self.subject.rewrite(&amp)?.report, &self.subject.model);
        let input = |(op, layer): (usize, &crate::passes::Layer)| {
            let value = model.reads(op).into_iter().find(|&value| model.values[value].name == layer.input)?;
            Some((report.decisions[op].node.clone()?, value))
        };
        let (inputs, mut ranges) = (Vec::from_iter(report.layers().filter_map(input)), HashMap::default());
        for step in self.steps.clone() {
            for (node, value) in &inputs {
                let amax: &mut f32 = ranges.entry(node.clone()).or_default();
                *amax = amax.max(self.peak(step, *value)? as f32);
            }
        }
        amp.known.ranges = Some(ranges);
        Ok(amp)
    }

    /// Explains a mode with a recipe that failed, and finds a finer recipe that passes.
    pub(super) fn explain_recipe(&mut self, report: &mut Report, recipe: Recipe) -> Result<()> {
        let Report { amp, exam, .. } = &*report;
        if !self.measure(&amp.all_wide(), f64::INFINITY)?.passes() {
            let exam = self.examine(&amp.all_wide(), &mut || Ok(()))?;
            report.finding = self.explain(&amp.all_wide(), &exam)?;
            report.notes.push(format!("it fails without {recipe} too, and that is what the cause is of"));
            return Ok(());
        }
        let is_forward = exam.measurement.failures().iter().all(|it| it.measure != Measure::Gradient);
        let mut suspects =
            Vec::from_iter(exam.surveys.iter().filter(|it| !is_forward || it.product == Product::Forward));
        suspects.sort_by(|a, b| b.suspicion().total_cmp(&a.suspicion()));
        // An outlier harms the layers after it too, so if no single layer cures it, the first with one is to blame.
        let spoilt = suspects.iter().filter(|it| it.spoilt_operand().is_some()).map(|it| it.op);
        let spoilt = IndexSet::<usize>::from_iter(spoilt);
        let others = suspects.iter().map(|it| it.op);
        let mut tried = Vec::new();
        for op in
            IndexSet::<usize>::from_iter(spoilt.iter().copied().chain(others)).into_iter().take(SUSPECTS)
        {
            let (pattern, mut without) = (layer_pattern(&self.subject.model, &exam.rewrite, op), amp.clone());
            without.keep.half.push(pattern.clone());
            tried.push((op, pattern, self.measure(&without, f64::INFINITY)?));
            if spoilt.contains(&op) && tried.last().is_some_and(|it| it.2.passes()) {
                break;
            }
        }
        let rank = |(op, _, without): &(usize, String, Measurement)| {
            (!without.passes(), spoilt.get(op).copied().unwrap_or(usize::MAX))
        };
        let best = tried
            .into_iter()
            .min_by(|a, b| rank(a).cmp(&rank(b)).then(a.2.tolerance_used().total_cmp(&b.2.tolerance_used())));
        let Some((op, pattern, without)) = best else { return Ok(()) };
        let own = Vec::from_iter(suspects.into_iter().filter(|it| it.op == op));
        let finding = self.blame_layer(exam, &own, &pattern, &without);

        let finer: &[Recipe] = match recipe {
            _ if amp.target == Target::Onnx => &[],
            Recipe::Fp8 => &[Recipe::Fp8Row, Recipe::Mxfp8],
            Recipe::Fp8Row | Recipe::Nvfp4 => &[Recipe::Mxfp8],
            Recipe::Mxfp8 => &[],
        };
        let mut passing = |recipe: Recipe| {
            let amp = Amp { recipe: Some(recipe), grad_rounding: None, ..amp.clone() };
            Some((recipe, self.measure(&amp, 1.0).ok().filter(Measurement::passes)?))
        };
        (report.finer, report.finding) = (finer.iter().find_map(|&recipe| passing(recipe)), Some(finding));
        Ok(())
    }

    /// `products` are the layer's, the most suspect first. `without` is the mode with the layer in half precision.
    fn blame_layer(
        &self,
        exam: &Examination,
        products: &[&Surveyed],
        pattern: &str,
        without: &Measurement,
    ) -> Finding {
        let (model, rewrite) = (&self.subject.model, &exam.rewrite);
        let spoilt = products.iter().find_map(|it| Some((*it, it.spoilt_operand()?)));
        let (product, loss) = spoilt.unwrap_or((products[0], products[0].worst_operand()));
        let (op, name) = (product.op, product.operand_name(model, rewrite, loss.factor));
        let shares = format!(
            "{} is flushed to zero, {} is subnormal and {} is clipped",
            percent(loss.flushed()),
            percent(loss.subnormal()),
            percent(loss.clipped())
        );
        let (cause, detail) = match spoilt {
            Some(_) => {
                let (line, spread) = product.outlier(loss);
                let detail = format!(
                    "{line} {} of `{name}` reaches {}, where a usual one reaches {}. It sets the scale of others, so in \
                     {} for the {} product {shares}",
                    spread.line,
                    figure(spread.largest),
                    figure(spread.usual),
                    loss.format,
                    product.product.name()
                );
                (Cause::Outlier, detail)
            }
            None => {
                let layers = text::count(
                    IndexSet::<usize>::from_iter(exam.surveys.iter().map(|it| it.op)).len() as u64,
                    "layer",
                );
                let detail = format!(
                    "the roundings of {layers} add up. This one's {} product has an error of {}; of `{name}` in {}, {shares}",
                    product.product.name(),
                    figure(product.error()),
                    loss.format
                );
                (Cause::TooFewBits, detail)
            }
        };
        let keep = format!("Keep this layer in half precision ({})", setting_at("keep_half", pattern));
        let remedy = match without.passes() {
            true => format!("{keep}, which passes: {}", without.summary()),
            false => format!("{keep}, and others too: alone, that leaves {}", without.summary()),
        };
        let value =
            model.reads(op).into_iter().find(|&value| model.values[value].name == name).or(model.output(op));
        let (first_bad_op, kind) = (model.describe(op, None), Some(model.kind(op).to_owned()));
        Finding { op: Some(op), kind, value, remedy, ..Finding::new(cause, first_bad_op, detail) }
    }
}

impl Report {
    pub(super) const PRODUCT_HEADINGS: [&str; 8] =
        ["layer", "product", "operand", "format", "clipped", "flushed", "outlier", "error"];

    /// A row for each quantised product, of its operand that loses more. The layer at fault comes first, then the
    /// most suspect. `outlier` is how many times larger a row or channel is than a usual one.
    pub(super) fn product_rows(&self, model: &Model) -> Vec<Vec<String>> {
        let at_fault = self.finding.as_ref().and_then(|finding| finding.op);
        let mut products = Vec::from_iter(&self.exam.surveys);
        products.sort_by(|a, b| {
            (Some(b.op) == at_fault)
                .cmp(&(Some(a.op) == at_fault))
                .then(b.suspicion().total_cmp(&a.suspicion()))
        });
        let row = |product: &Surveyed| {
            let (loss, decision) = (product.worst_operand(), &self.exam.rewrite.report.decisions[product.op]);
            let layer =
                model.nodes[product.op].op.module().or(decision.node.as_deref()).unwrap_or(&decision.output);
            vec![
                layer.to_owned(),
                product.product.name().to_owned(),
                loss.factor.name().to_owned(),
                loss.format.to_string(),
                percent(loss.clipped()),
                percent(loss.flushed()),
                figure(product.outlier(loss).1.ratio()),
                figure(product.error()),
            ]
        };
        products.into_iter().map(row).collect()
    }

    /// The layers that follow the recipe, and the most that any operand loses.
    pub(super) fn narrow_words(&self, model: &Model) -> Option<String> {
        let rewrite = &self.exam.rewrite;
        let most = |share: fn(&Loss) -> f64| {
            let all = self
                .exam
                .surveys
                .iter()
                .flat_map(|product| product.operands.iter().map(move |it| (product, it)));
            let (product, loss) = all.max_by(|a, b| share(a.1).total_cmp(&share(b.1)))?;
            let name = product.operand_name(model, rewrite, loss.factor);
            Some(if share(loss) > 0.0 {
                format!("up to {} (of `{name}`)", percent(share(loss)))
            } else {
                "nothing".to_owned()
            })
        };
        let (clipped, flushed) = (most(Loss::clipped)?, most(Loss::flushed)?);
        let narrow = rewrite.report.layers().filter(|(_, layer)| !layer.narrow.is_empty()).count();
        let layers = text::count(rewrite.report.layers().count() as u64, "layer");
        Some(format!("{narrow} of {layers}; {clipped} is clipped, and {flushed} is flushed to zero"))
    }

    /// What is worth knowing of a recipe, whether or not it passes.
    pub(super) fn recipe_notes(&self) -> Option<String> {
        let fixed = format!(
            "the file's scales are fixed, here on these same batches; larger inputs will be clipped, so give ample {}",
            setting("data")
        );
        self.exam.rewrite.report.why_idle().or(self.amp.known.ranges.as_ref().map(|_| fixed))
    }
}
