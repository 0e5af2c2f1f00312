//! Carries a rewrite of a whole program over to a part that was cut out of it.

use super::flow::Flow;
use super::placement::Placement;
use super::{Amp, Policy, Target, weights};
use crate::collections::{HashMap, HashSet};
use crate::error::Result;
use crate::ir::{DType, Names, Program, Role};

/// What a rewrite decides for one program.
struct Decided {
    /// The patterns that have an effect, each with whether it is one for half precision.
    patterns: HashSet<(bool, String)>,
    /// By the outputs of each forward op; `None` for a name that several write.
    precisions: HashMap<String, Option<DType>>,
    half_io: HashSet<String>,
    /// The outputs of the first and the last layer under a recipe.
    ends: Option<[String; 2]>,
}

impl Amp {
    /// The rewrite that gives the ops of `part` the precisions that this one gives them in `whole`.
    ///
    /// It lacks the patterns that concern only the rest, of `whole` or of its `other` translation. Where the rest
    /// decides an op's precision, a pattern does so instead, unless the target is ONNX, which follows its file.
    pub(crate) fn for_part(&self, whole: &Program, other: Option<&Program>, part: &Program) -> Result<Self> {
        let mut amp = self.clone();
        let in_whole = amp.decide(whole)?;
        let is_left =
            |name: &&String| part.outputs.contains(name) || part.data().any(|var| var.name == **name);
        amp.half_io = in_whole.half_io.iter().filter(is_left).cloned().collect();
        amp.known.ends.clone_from(&in_whole.ends);
        let in_part = amp.decide(part)?;
        let other_ops = Vec::from_iter(other.iter().flat_map(|it| it.main.nested_ops()));
        amp.retain_patterns(|is_half, pattern| {
            let key = (is_half, pattern.to_owned());
            let is_in_other = || !Policy::select(pattern, &other_ops).is_empty();
            in_part.patterns.contains(&key) || !(in_whole.patterns.contains(&key) || is_in_other())
        });
        let ops = Vec::from_iter(whole.main.nested_ops());
        let lost = in_whole.patterns.difference(&in_part.patterns).flat_map(|it| Policy::select(&it.1, &ops));
        let lost: HashSet<&str> = lost.flat_map(|op| ops[op].outputs.names()).collect();
        let supplied = part.data().map(|var| var.name.as_str()).filter(|name| whole.main.var(name).is_none());
        let supplied: HashSet<&str> = supplied.collect();
        for op in part.main.nested_ops() {
            let Some(name) = op.outputs.names().next() else { continue };
            // The copies that stand in for an op have neither its type nor its class.
            let is_operand = op.node.is_some() && whole.main.var(name).is_none();
            let stands_in = is_operand || op.inputs.names().any(|name| supplied.contains(name));
            let of_node = || ops.iter().rfind(|it| it.node == op.node)?.outputs.names().next();
            let own = if is_operand { of_node() } else { Some(name) };
            let wanted = own.and_then(|own| in_whole.precisions.get(own));
            let (Some(wanted), Some(Some(found))) = (wanted, in_part.precisions.get(name)) else { continue };
            let is_pinned = match self.target {
                Target::Onnx => stands_in && lost.contains(name),
                _ => stands_in || wanted.is_some_and(|wanted| wanted != *found),
            };
            if is_pinned {
                let Policy { fp32, half, .. } = &mut amp.policy;
                if wanted.is_some_and(DType::is_half) { half } else { fp32 }.push(name.to_owned());
            }
        }
        Ok(amp)
    }

    fn retain_patterns(&mut self, mut keep: impl FnMut(bool, &str) -> bool) {
        for Policy { fp32, half, narrow } in [&mut self.policy, &mut self.keep] {
            fp32.retain(|pattern| keep(false, pattern));
            [half, narrow].into_iter().for_each(|patterns| patterns.retain(|pattern| keep(true, pattern)));
        }
    }

    /// Passes over the patterns that have no effect on this program.
    fn decide(&self, program: &Program) -> Result<Decided> {
        let (mut amp, mut program, mut patterns) = (self.clone(), program.clone(), HashSet::default());
        let (settings, phases, _) = amp.prepare(&mut program)?;
        let flow = Flow::new(&program, &phases, settings.target);
        let ops = Vec::from_iter(flow.sites.iter().map(|site| site.op));
        amp.retain_patterns(|is_half, pattern| {
            let of_product = Policy::of_product(pattern).filter(|_| is_half).map(|(_, rest)| rest);
            let counts = Policy::select(of_product.unwrap_or(pattern), &ops)
                .iter()
                .any(|&op| !is_half || flow.sites[op].precision.is_some());
            let alone = Amp {
                policy: Policy { fp32: vec![pattern.to_owned()], ..Policy::default() },
                ..Amp::default()
            };
            let counts = counts || weights::chosen(&flow, &alone).is_ok_and(|chosen| !chosen.is_empty());
            patterns.extend(counts.then(|| (is_half, pattern.to_owned())));
            counts
        });
        let placement = Placement::new(&program, &phases, &amp, &settings, None, &mut Names::default())?;
        let mut precisions = HashMap::default();
        for (site, &precision) in placement.flow.sites.iter().zip(&placement.precisions) {
            for name in site.op.outputs.names().filter(|_| site.op.role == Role::Forward) {
                precisions.entry(name.to_owned()).and_modify(|it| *it = None).or_insert(precision);
            }
        }
        let output = |(site, _): &(usize, _)| Some(flow.sites[*site].op.outputs.first("Out")?.to_owned());
        let ends = placement.layers.first().and_then(output).zip(placement.layers.last().and_then(output));
        Ok(Decided { patterns, precisions, half_io: settings.half_io, ends: ends.map(Into::into) })
    }
}
