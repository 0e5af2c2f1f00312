//! Finds the scales of an ONNX file in fp8, which are fixed, by running the model on data.

use super::{Data, Session, SessionOptions};
use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::ir::Program;
use crate::passes::{Amp, Target};
use crate::setting::{setting, setting_at};

impl Amp {
    /// Runs an ONNX model on all of `data`, and notes the largest magnitude that each layer reads.
    ///
    /// [`OnnxModel::rewrite`](crate::OnnxModel::rewrite) needs that for [`Recipe::Fp8`](crate::Recipe::Fp8).
    /// In the file, larger values saturate.
    ///
    /// # Errors
    /// If the rewrite has no recipe that ONNX holds, the model cannot run on the data, or a layer's input is not finite.
    pub fn calibrate(&mut self, program: &Program, data: Data<'_>, options: SessionOptions) -> Result<()> {
        if self.recipe.is_none() {
            let (data, fp8) = (setting("data"), setting_at("recipe", "fp8"));
            return Err(Error::setting(format!(
                "{data} only calibrates {fp8} for an ONNX file; leave it out"
            )));
        }
        let report = Self { target: Target::Onnx, ..self.clone() }.place_nodes(&mut program.clone())?.report;
        let layers = report
            .layers()
            .filter_map(|(index, layer)| Some((report.decisions[index].node.clone()?, layer.input.clone())));
        let (nodes, inputs): (Vec<String>, Vec<String>) = layers.unzip();

        let mut session = Session::new(program, options)?;
        let needed = session.evaluation_inputs(&inputs);
        let mut feed = data
            .open(&mut session, &needed, 1, None, |it, types| it.evaluation_plan(types, &inputs).map(drop))?;
        let count = feed.shards().map_or(u64::MAX, |data| data.batch_count() as u64);
        let mut ranges = HashMap::default();
        for step in 0..count {
            let Some(batch) = feed.for_evaluation(step, &mut session)? else { break };
            for ((node, name), tensor) in
                nodes.iter().zip(&inputs).zip(session.evaluate_batch(&batch, &inputs)?.1)
            {
                if tensor.values().any(|value| !value.is_finite()) {
                    return Err(Error::data(format!(
                        "`{name}`, which node `{node}` reads, is not finite on batch {step}, so it has no scale; \
                         `audit` finds the cause"
                    )));
                }
                let amax: &mut f32 = ranges.entry(node.clone()).or_default();
                *amax = amax.max(tensor.largest_finite() as f32);
            }
        }
        self.known.ranges = Some(ranges);
        Ok(())
    }
}
