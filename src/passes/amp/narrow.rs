//! Gives layers a recipe below 16 bits, once every op has its precision.

use std::fmt;

use serde::Serialize;

use super::flow::Flow;
use super::lineage::Lineage;
use super::rules::{self, Verdict};
use super::{Amp, Policy, Reason, Rounding, Target};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::ir::graph::OpId;
use crate::ir::{DType, Dialect, Op, Product, Recipe};
use crate::ops::{LayerRecipe, Precision};
use crate::text::escape_controls;

/// A matmul of an activation with a weight, and which of its products follow the recipe.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Layer {
    /// Of the products that the program computes, those that do and those that do not.
    pub narrow: Vec<Product>,
    pub wide: Vec<Product>,
    /// Why some do not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<Wide>,
    /// The activation that it reads.
    #[serde(skip)]
    pub input: String,
    /// The op's attributes.
    #[serde(skip)]
    pub recipe: LayerRecipe,
    /// The positions of its gradient ops among the report's decisions.
    #[serde(skip)]
    pub gradients: Vec<usize>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wide {
    FirstLayer,
    LastLayer,
    /// The op is in fp32.
    Precision,
    Pattern(String),
}

/// What a recipe knows of a program beyond its ops.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Known {
    /// For an ONNX file, the largest magnitude in the input of each node that is a layer.
    pub ranges: Option<HashMap<String, f32>>,
    /// For a part of a program, the outputs of the first and the last layer of the whole.
    pub ends: Option<[String; 2]>,
}

impl Policy {
    /// The product that a pattern begins with, as `weight_grad:` does, and the rest of it.
    pub(crate) fn of_product(pattern: &str) -> Option<(Product, &str)> {
        pattern.split_once(':').and_then(|(name, rest)| Some((Product::named(name)?, rest)))
    }
}

/// The layers, by their sites.
pub(super) fn choose(
    flow: &Flow,
    verdicts: &[Verdict],
    precisions: &[Option<DType>],
    amp: &Amp,
    dtype: DType,
) -> Result<Vec<(usize, Layer)>> {
    let Some(recipe) = amp.recipe else { return Ok(Vec::new()) };
    let lineage = Lineage::of(flow);
    let sites = flow.forward_ops().filter_map(|op| Some((op.0, weight_of(flow, &lineage, op, amp.target)?)));
    let sites = Vec::from_iter(sites);

    // For each layer and product, why it stays wide.
    let is_end = |layer: usize, end: usize| match &amp.known.ends {
        Some(ends) => flow.sites[sites[layer].0].op.outputs.names().any(|name| name == ends[end]),
        None => layer == [0, sites.len() - 1][end],
    };
    let usual = |layer: usize| {
        is_end(layer, 0).then_some(Wide::FirstLayer).or(is_end(layer, 1).then_some(Wide::LastLayer))
    };
    let mut choices = Vec::from_iter((0..sites.len()).map(|layer| [(); 3].map(|()| usual(layer))));
    // The settings beat the policy, but `*` only lifts the rule about the ends, so that a cure holds beside it.
    let (all, some): (Vec<String>, Vec<String>) = amp.keep.narrow.iter().cloned().partition(|it| it == "*");
    let patterns = [
        (&amp.policy.narrow, true),
        (&all, true),
        (&amp.policy.half, false),
        (&some, true),
        (&amp.keep.half, false),
    ];
    // A variant or a part may lack the layers that a pattern has found in the whole program.
    let is_vouched_for = flow.program.sizing.held.is_some() || amp.known.ends.is_some();
    for (pattern, is_narrow) in
        patterns.into_iter().flat_map(|(list, is)| list.iter().map(move |it| (it, is)))
    {
        let (product, leaders) = selected(flow, pattern)?;
        let layers =
            Vec::from_iter((0..sites.len()).filter(|&layer| leaders.binary_search(&sites[layer].0).is_ok()));
        if layers.is_empty() && (is_narrow || product.is_some()) && !is_vouched_for {
            return Err(Error::program(format!(
                "the pattern `{pattern}` matches no matmul of an activation with a weight, and only those take a recipe; remove it"
            )));
        }
        for (layer, own) in layers.into_iter().flat_map(|layer| Product::ALL.map(|it| (layer, it))) {
            if product.is_none_or(|product| product == own) {
                choices[layer][own as usize] = (!is_narrow).then(|| Wide::Pattern(pattern.clone()));
            }
        }
    }

    let rounding = amp.grad_rounding.unwrap_or(if recipe == Recipe::Nvfp4 {
        Rounding::Stochastic
    } else {
        Rounding::Nearest
    });
    let layer = |(number, mut choices): (usize, [Option<Wide>; 3])| {
        let (index, weight) = sites[number];
        let (site, verdict) = (&flow.sites[index], &verdicts[flow.sites[index].leader]);
        let is_kept = verdict.class == Precision::Fp32 && matches!(verdict.reason, Reason::Policy { .. });
        if precisions[index] != Some(dtype) || is_kept {
            choices = [(); 3].map(|()| Some(Wide::Precision));
        }
        let has =
            |operand: usize| site.followers.iter().any(|op| flow.sites[op.0].op.factor_gradients()[operand]);
        let computed = Product::ALL.into_iter().zip([true, has(1 - weight), has(weight)]).filter(|it| it.1);
        let is_narrow = |product: &Product| choices[*product as usize].is_none();
        let (narrow, wide): (Vec<Product>, Vec<Product>) = computed.map(|it| it.0).partition(is_narrow);
        let ranges = amp.known.ranges.as_ref().filter(|_| amp.target == Target::Onnx);
        let recipe = LayerRecipe {
            recipe,
            weight,
            products: Product::ALL.into_iter().filter(is_narrow).collect(),
            stream: (rounding == Rounding::Stochastic).then_some(number as u32),
            amax: ranges.and_then(|ranges| ranges.get(site.op.node.as_deref()?).copied()),
        };
        let why = wide.first().and_then(|&product| choices[product as usize].clone());
        let input = site.op.factors().map_or("", |factors| factors[1 - weight]).to_owned();
        (
            index,
            Layer {
                narrow,
                wide,
                why,
                input,
                recipe,
                gradients: site.followers.iter().map(|op| op.0).collect(),
            },
        )
    };
    Ok(choices.into_iter().enumerate().map(layer).collect())
}

/// Which of its operands is the weight, if the op can take a recipe.
fn weight_of(flow: &Flow, lineage: &Lineage, op: OpId, target: Target) -> Option<usize> {
    let site = &flow.sites[op.0];
    let factors = site.op.factors().filter(|_| lineage.is_layer(op) && site.precision.is_some())?;
    // The matrix of a Fourier transform is no weight.
    let is_own_node = |kind: &str| ["MatMul", "Gemm", "Einsum", "GroupedMatMul"].contains(&kind);
    let can_be_written = || flow.node_limits(site.op).is_some_and(|limits| limits.takes_fp8);
    if site.op.is_from(Dialect::Onnx) && !site.op.node_type.as_deref().is_none_or(is_own_node)
        || target == Target::Onnx && !can_be_written()
    {
        return None;
    }
    let varies =
        |name| site.reads.iter().any(|it| flow.graph.name(it.value) == name && lineage.varying.has(it.value));
    let [first, second] = factors.map(varies);
    (first != second).then_some(usize::from(first))
}

/// The product that a pattern means, unless it means all, and the sorted sites that it selects.
fn selected(flow: &Flow, pattern: &str) -> Result<(Option<Product>, Vec<usize>)> {
    let ops = Vec::from_iter(flow.sites.iter().map(|site| site.op));
    let (product, rest) =
        match Policy::of_product(pattern).filter(|_| Policy::select(pattern, &ops).is_empty()) {
            Some((product, rest)) => (Some(product), rest),
            None => (None, pattern),
        };
    let leaders = HashSet::from_iter(rules::matched_leaders(flow, rest, Precision::Free)?);
    // A node of an ONNX graph has one leader, which need not be its matmul.
    let sites = (0..ops.len()).filter(|&site| leaders.contains(&flow.sites[site].leader)).collect();
    Ok((product, sites))
}

/// `positions` has the place of each site among `ops`.
pub(super) fn attach(layers: &[(usize, Layer)], flow: &Flow, ops: &mut [Op], positions: &[usize]) {
    for (site, layer) in layers.iter().filter(|(_, layer)| !layer.recipe.products.is_empty()) {
        let sites = flow.sites[*site].followers.iter().map(|op| op.0).chain([*site]);
        sites.for_each(|site| layer.recipe.attach(&mut ops[positions[site]]));
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (recipe, names) = (self.recipe.recipe, |list: &[Product]| {
            Vec::from_iter(list.iter().map(|it| it.name())).join(", ")
        });
        match (&self.why, &self.narrow[..]) {
            (None, _) => write!(f, "in {recipe}"),
            (Some(why), []) => write!(f, "not in {recipe}, {why}"),
            (Some(why), narrow) => {
                write!(f, "{} in {recipe}, but not {}, {why}", names(narrow), names(&self.wide))
            }
        }
    }
}

impl fmt::Display for Wide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FirstLayer => write!(f, "as the first layer"),
            Self::LastLayer => write!(f, "as the last layer"),
            Self::Precision => write!(f, "as it stays fp32"),
            Self::Pattern(pattern) => write!(f, "by the pattern `{}`", escape_controls(pattern)),
        }
    }
}
