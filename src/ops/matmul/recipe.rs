//! The attributes by which a matmul, and its gradient op, take a recipe.

use super::quantise::Quantiser;
use crate::ir::{Attr, DType, Factor, Op, Product, Recipe};
use crate::ops::rounding::Noise;
use crate::ops::{Infer, Lower, OpDef, OpResult};

const RECIPE: &str = "recipe";
const WEIGHT: &str = "recipe_weight";
const PRODUCTS: &str = "recipe_products";
const STREAM: &str = "recipe_stream";
const AMAX: &str = "recipe_amax";
const ATTRS: [&str; 5] = [RECIPE, WEIGHT, PRODUCTS, STREAM, AMAX];

/// What one layer quantises.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct LayerRecipe {
    pub recipe: Recipe,
    /// Which of [`Op::factors`] is the weight.
    pub weight: usize,
    pub products: Vec<Product>,
    /// If gradients are rounded stochastically, the layer's own stream of random numbers.
    pub stream: Option<u32>,
    /// The magnitude that the input's one scale is fixed for, in place of its current largest.
    pub amax: Option<f32>,
}

impl Op {
    /// The two operands of a matmul that can take a recipe.
    pub(crate) fn factors(&self) -> Option<[&str; 2]> {
        match (self.kind.as_str(), self.inputs.get("Operands")) {
            ("einsum", [x, y]) => Some([x, y]),
            ("mv", _) => Some([self.inputs.first("X")?, self.inputs.first("Vec")?]),
            ("matmul_v2" | "matmul" | "bmm" | "mul" | "addmm", _) => {
                Some([self.inputs.first("X")?, self.inputs.first("Y")?])
            }
            _ => None,
        }
    }

    /// For the gradient op of such a matmul, whether it computes the gradient of each operand.
    pub(crate) fn factor_gradients(&self) -> [bool; 2] {
        let listed = |place: usize| {
            self.outputs.get("Operands@GRAD").get(place).is_some_and(|it| it != crate::ir::EMPTY)
        };
        let has = |slot: &str| self.outputs.first(slot).is_some();
        [listed(0) || has("X@GRAD"), listed(1) || has("Y@GRAD") || has("Vec@GRAD")]
    }

    pub(crate) fn recipe(&self) -> Option<Recipe> {
        // An unknown op may have an attribute of that name.
        self.attrs.get(RECIPE)?.as_str()?.parse().ok().filter(|_| crate::ops::find(&self.kind).is_some())
    }

    pub(crate) fn clear_recipe(&mut self) {
        if self.recipe().is_some() {
            ATTRS.iter().for_each(|name| self.attrs.remove(name));
        }
    }
}

impl OpDef {
    pub(super) fn takes_recipe(self) -> Self {
        ATTRS.into_iter().fold(self, Self::tolerates)
    }
}

impl LayerRecipe {
    pub fn attach(&self, op: &mut Op) {
        op.attrs.set(RECIPE, self.recipe.name());
        op.attrs.set(WEIGHT, self.weight as i32);
        op.attrs.set(PRODUCTS, Attr::Strs(self.products.iter().map(|it| it.name().to_owned()).collect()));
        self.stream.into_iter().for_each(|stream| op.attrs.set(STREAM, stream as i32));
        self.amax.into_iter().for_each(|amax| op.attrs.set(AMAX, amax));
    }

    fn of(op: &Op) -> OpResult<Option<Self>> {
        fn read<T>(
            op: &Op,
            name: &str,
            expected: &str,
            parse: impl Fn(&Attr) -> Option<T>,
        ) -> OpResult<Option<T>> {
            let bad = |value: &Attr| format!("the attribute `{name}` cannot be {value}; give {expected}");
            op.attrs.get(name).map(|value| parse(value).ok_or_else(|| bad(value))).transpose()
        }
        let number = |value: &Attr, limit: u32| u32::try_from(value.as_int()?).ok().filter(|it| *it < limit);
        let Some(recipe) = read(op, RECIPE, "fp8, fp8-row, mxfp8 or nvfp4", |it| it.as_str()?.parse().ok())?
        else {
            let stray = ATTRS.into_iter().find(|name| op.attrs.get(name).is_some());
            return stray
                .map_or(Ok(None), |name| Err(format!("the attribute `{name}` needs `{RECIPE}` too")));
        };
        let products =
            read(op, PRODUCTS, "a list of forward, input_grad and weight_grad", |value| match value {
                Attr::Strs(names) => names.iter().map(|name| Product::named(name)).collect(),
                _ => None,
            })?;
        let amax = read(op, AMAX, "a finite number, 0 or more, and only with fp8", |value| {
            Some(value.as_float()? as f32).filter(|it| it.is_finite() && *it >= 0.0 && recipe == Recipe::Fp8)
        })?;
        Ok(Some(Self {
            recipe,
            weight: read(op, WEIGHT, "0 or 1", |it| number(it, 2))?.unwrap_or(1) as usize,
            products: products.unwrap_or(Product::ALL.into()),
            stream: read(op, STREAM, "a whole number below 2^28", |it| number(it, 1 << 28))?,
            amax,
        }))
    }

    /// Refuses a recipe that the op could not follow. `operands` are the dtypes of all that it multiplies.
    pub(super) fn check(cx: &Infer, operands: &[DType]) -> OpResult {
        let fits = operands.len() == 2 && operands.iter().all(|&it| it.is_half() || it == DType::Fp32);
        match Self::of(cx.op)? {
            Some(_) if !fits => {
                Err(format!("`{RECIPE}` needs two operands in fp32, fp16 or bf16; remove it"))
            }
            _ => Ok(()),
        }
    }
}

/// The quantisers of one product, in the order of the op's operands. In the product that gives an operand's
/// `gradient`, that of the output takes the operand's place.
pub(super) fn quantisers(cx: &Lower, gradient: Option<usize>) -> OpResult<Option<[Quantiser; 2]>> {
    let Some(layer) = LayerRecipe::of(cx.op)? else { return Ok(None) };
    let product = match gradient {
        None => Product::Forward,
        Some(operand) if operand == layer.weight => Product::WeightGrad,
        Some(_) => Product::InputGrad,
    };
    let quantiser = |operand: usize| {
        let factor = match operand {
            _ if Some(operand) == gradient => Factor::Gradient,
            _ if operand == layer.weight => Factor::Weight,
            _ => Factor::Input,
        };
        let stream = layer.stream.filter(|_| factor == Factor::Gradient);
        Quantiser {
            recipe: layer.recipe,
            product,
            factor,
            amax: layer.amax.filter(|_| factor == Factor::Input),
            noise: stream.map(|stream| Noise::of_gradient(cx, 2 * stream + operand as u32)),
        }
    };
    Ok(layer.products.contains(&product).then(|| [0, 1].map(quantiser)))
}
