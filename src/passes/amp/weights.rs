//! The patterns that choose how a weight is stored, whatever its readers compute in.

use wildmatch::WildMatch;

use super::flow::Flow;
use super::{Amp, Policy};
use crate::collections::HashMap;
use crate::error::{Error, Result, suggest};
use crate::ir::VarKind;
use crate::ir::graph::OpId;
use crate::ops::Precision;

impl Policy {
    /// Before a pattern, it means the weights that such ops read, or else the weights of that name.
    pub(crate) const WEIGHT: &str = "weight:";
}

/// As among ops, fp32 beats half and the settings beat the policy. So an op that the settings keep in fp32 reads an
/// unrounded weight.
pub(super) fn chosen<'a>(flow: &Flow<'a>, amp: &Amp) -> Result<HashMap<&'a str, Precision>> {
    let ops = Vec::from_iter(flow.sites.iter().map(|site| site.op));
    let read_by = |pattern: &str| {
        let operands = Policy::select(pattern, &ops).into_iter().flat_map(|op| flow.operands(OpId(op)));
        let weights = operands.filter_map(|value| flow.var(value)).filter(|var| var.kind == VarKind::Param);
        weights.map(|var| var.name.as_str())
    };
    let names = || flow.program.params().map(|var| var.name.as_str());
    let mut chosen = HashMap::default();
    for (policy, beats_policy) in [(&amp.policy, false), (&amp.keep, true)] {
        for (patterns, class) in [(&policy.half, Precision::Half), (&policy.fp32, Precision::Fp32)] {
            for pattern in patterns {
                // An op's own label may start so, as `weight:0` does.
                let of_weights = pattern.strip_prefix(Policy::WEIGHT);
                let Some(rest) = of_weights.filter(|_| Policy::select(pattern, &ops).is_empty()) else {
                    if beats_policy && class == Precision::Fp32 {
                        read_by(pattern).for_each(|name| _ = chosen.remove(name));
                    }
                    continue;
                };
                let (mut weights, glob) = (Vec::from_iter(read_by(rest)), WildMatch::new(rest));
                if weights.is_empty() {
                    weights.extend(names().filter(|name| glob.matches(name)));
                }
                if weights.is_empty() && flow.program.sizing.held.is_none() {
                    return Err(Error::program(format!(
                        "the pattern `{pattern}` matches no weight, and no op that reads one (`show` lists them){}",
                        suggest(rest, names())
                    )));
                }
                chosen.extend(weights.into_iter().map(|name| (name, class)));
            }
        }
    }
    Ok(chosen)
}
