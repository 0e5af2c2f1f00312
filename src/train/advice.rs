//! What is worth saying about a session before it trains, since nothing would show that it learns badly.

use super::Session;
use super::event::Observer;
use super::session::mean;
use crate::error::Result;
use crate::ir::{DType, Op};
use crate::passes::{eval_mode_note, random_in_evaluation};
use crate::setting::{setting, setting_at};
use crate::text;

impl Session {
    pub(crate) fn advise(&mut self, observer: &mut Observer) -> Result<()> {
        eval_mode_note(&self.program).map_or(Ok(()), |note| observer.note(note))?;
        let warnings = [self.zero_rate(), self.used_schedule(), self.no_masters(), self.rebuilt_masters()];
        warnings.into_iter().flatten().try_for_each(|warning| observer.warn(warning))
    }

    pub(crate) fn evaluation_note(&self) -> Option<String> {
        let random = random_in_evaluation(&self.program);
        (!random.is_empty())
            .then(|| format!("evaluation still draws random numbers: {}", text::names(&random)))
    }

    fn zero_rate(&mut self) -> Option<String> {
        let rate = self.training.learning_rate.clone().filter(|it| self.settings.contains_key(it))?;
        (!self.rate_is_driven && mean(&self.get(&rate).ok()?) == 0.0).then(|| {
            format!(
                "the learning rate is 0, so nothing will be learnt. Paddle keeps its scheduler in Python, and saves \
                 only the first rate; set the rate with {}",
                setting("lr")
            )
        })
    }

    /// A saved state has the schedule's counter, and the schedule may be at its end.
    fn used_schedule(&mut self) -> Option<String> {
        let names = Vec::from_iter(self.schedule_state().filter(|_| self.step == 0).map(str::to_owned));
        let counters =
            names.iter().filter_map(|name| self.get(name).ok()).filter(|it| !it.dtype().is_float());
        let count = counters.map(|counter| mean(&counter)).find(|count| *count > 1.0)?;
        Some(format!(
            "the rate's schedule goes on from update {count}, a count that came with the weights; \
             to start it afresh, load the result of {}",
            setting("export")
        ))
    }

    /// At o3 the user has asked for this, and the optimizer works on a temporary in fp32.
    fn no_masters(&self) -> Option<String> {
        let main = &self.program.main;
        let half = |op: &Op| {
            let param = op.outputs.first("ParamOut").filter(|_| op.inputs.first("MasterParam").is_none())?;
            main.ty(param).map(|ty| ty.dtype).filter(|dtype| dtype.is_half())
        };
        let dtypes: Vec<DType> = main.nested_ops().filter_map(half).collect();
        let (dtype, count) = (dtypes.first()?, text::count(dtypes.len() as u64, "weight"));
        Some(format!(
            "the optimizer updates {count} in {dtype} with no fp32 masters, so small updates are lost; \
             give {} to get masters",
            setting_at("dtype", dtype)
        ))
    }

    fn rebuilt_masters(&mut self) -> Option<String> {
        let names = Vec::from_iter(std::mem::take(&mut self.rebuilt));
        (!names.is_empty()).then(|| {
            format!(
                "the masters of {} were rebuilt from half values, which came with no masters; \
                 if there is an fp32 copy of these weights, start from that",
                text::names(&names)
            )
        })
    }
}
