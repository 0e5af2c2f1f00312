//! Elementwise steps. Each is folded if its inputs are known, and otherwise becomes ops.

use super::Outcome;
use super::graph::Graph;
use super::size::{Size, broadcast};
use super::value::{Element, Value};
use crate::ir::{DType, Op, Var, VarKind};

impl Graph {
    /// An op of one input and no attributes.
    pub fn unary(&mut self, kind: &str, x: &Value) -> Outcome<Value> {
        let folded =
            self.fold(if kind.starts_with("is") { DType::Bool } else { x.dtype }, &x.shape, |place| {
                fold_unary(kind, x.at(place)?)
            });
        folded.filter(|_| x.is_known()).map_or_else(|| self.emit(Op::new(kind), &[("X", x)]), Ok)
    }

    /// Arithmetic, a comparison or logic, with broadcasting.
    pub fn binary(&mut self, kind: &str, x: &Value, y: &Value) -> Outcome<Value> {
        self.binary_op(Op::new(kind), x, y)
    }

    /// [`Graph::binary`] for an op whose attributes bear only on its gradient.
    pub fn binary_op(&mut self, op: Op, x: &Value, y: &Value) -> Outcome<Value> {
        let kind = op.kind.as_str();
        if x.dtype != y.dtype {
            return Err(format!("`{}` is {} but `{}` is {}", x.name, x.dtype, y.name, y.dtype));
        }
        let shape = broadcast(&x.shape, &y.shape)?;
        let dtype = if ["elementwise_", "bitwise_", "remainder"].iter().any(|start| kind.starts_with(start)) {
            x.dtype
        } else {
            DType::Bool
        };
        if let Some(value) = self.fold(dtype, &shape, |place| fold_binary(kind, x.at(place)?, y.at(place)?)) {
            return Ok(value);
        }
        // A plain number becomes an attribute.
        let number = |value: &Value, other: &Value| {
            value.as_attr().filter(|number| number.is_finite() && dtype.is_float() && other.shape == shape)
        };
        match (kind, number(x, y), number(y, x)) {
            ("elementwise_add", _, Some(term)) => self.affine(x, 1.0, term),
            ("elementwise_add", Some(term), _) => self.affine(y, 1.0, term),
            ("elementwise_sub", _, Some(term)) => self.affine(x, 1.0, -term),
            ("elementwise_sub", Some(term), _) => self.affine(y, -1.0, term),
            ("elementwise_mul", _, Some(factor)) => self.affine(x, factor, 0.0),
            ("elementwise_mul", Some(factor), _) => self.affine(y, factor, 0.0),
            _ => self.emit(op, &[("X", x), ("Y", y)]),
        }
    }

    pub fn add(&mut self, x: &Value, y: &Value) -> Outcome<Value> {
        self.binary("elementwise_add", x, y)
    }

    pub fn mul(&mut self, x: &Value, y: &Value) -> Outcome<Value> {
        self.binary("elementwise_mul", x, y)
    }

    /// [`Graph::binary`] with a number on the right.
    pub fn with_number(&mut self, kind: &str, x: &Value, number: f64) -> Outcome<Value> {
        let y = self.number(x.dtype, number)?;
        self.binary(kind, x, &y)
    }

    /// `x * factor + term`.
    pub fn affine(&mut self, x: &Value, factor: f32, term: f32) -> Outcome<Value> {
        let op = match (factor, term) {
            (1.0, 0.0) => return Ok(x.clone()),
            _ if !x.dtype.is_float() => return Err(format!("it scales `{}`, which is {}", x.name, x.dtype)),
            (_, 0.0) => Op::new("scale").attr("scale", factor),
            _ => Op::new("scale").attr("scale", factor).attr("bias", term),
        };
        self.emit(op, &[("X", x)])
    }

    pub fn cast(&mut self, x: &Value, dtype: DType) -> Outcome<Value> {
        if x.dtype == dtype {
            return Ok(x.clone());
        }
        let op = Op::new("cast").attr("in_dtype", x.dtype).attr("out_dtype", dtype);
        self.fold(dtype, &x.shape, |place| x.at(place)).map_or_else(|| self.emit(op, &[("X", x)]), Ok)
    }

    /// `x` where `condition` holds, else `y`, with broadcasting.
    pub fn select(&mut self, condition: &Value, x: &Value, y: &Value) -> Outcome<Value> {
        let shape = broadcast(&condition.shape, &broadcast(&x.shape, &y.shape)?)?;
        let chosen =
            |place: &[usize]| if condition.at(place)? == Element::int(0) { y.at(place) } else { x.at(place) };
        if let Some(value) = self.fold(x.dtype, &shape, chosen) {
            return Ok(value);
        }
        let condition = self.expand(condition, &shape)?;
        let mut spread = |value: &Value| match value.as_attr().filter(|_| value.shape != shape) {
            Some(number) => self.filled_like(&condition, value.dtype, number),
            None => self.expand(value, &shape),
        };
        let (x, y) = (spread(x)?, spread(y)?);
        self.emit(Op::new("where"), &[("Condition", &condition), ("X", &x), ("Y", &y)])
    }

    /// An op's first output, and that in the slot `second`, which has the same shape.
    pub fn emit_pair(&mut self, op: Op, x: &Value, second: &str, dtype: DType) -> Outcome<Vec<Value>> {
        let name = self.fresh(&second.to_lowercase());
        let first = self.emit(op.output(second, &name), &[("X", x)])?;
        let second = Value { name, dtype, ..first.clone() };
        self.program.main.declare(Var::new(&second.name, VarKind::Temp, second.ty()));
        Ok(vec![first, second])
    }

    pub fn filled_like(&mut self, model: &Value, dtype: DType, number: f32) -> Outcome<Value> {
        self.emit(Op::new("fill_any_like").attr("value", number).attr("dtype", dtype), &[("X", model)])
    }

    /// One of the `reduce_` ops.
    pub fn reduce(&mut self, kind: &str, x: &Value, axes: &[usize], keep: bool) -> Outcome<Value> {
        if axes.is_empty() {
            return Ok(x.clone());
        }
        let axes = Vec::from_iter(axes.iter().map(|&axis| axis as i64));
        self.emit(Op::new(kind).attr("dim", axes).attr("keep_dim", keep), &[("X", x)])
    }

    /// `x` times `y`, or times the transpose of `y`.
    pub fn matmul(&mut self, x: &Value, y: &Value, transposed: bool) -> Outcome<Value> {
        let op = Op::new("matmul_v2");
        self.emit(if transposed { op.attr("trans_y", true) } else { op }, &[("X", x), ("Y", y)])
    }
}

fn fold_unary(kind: &str, x: Element) -> Option<Element> {
    Some(match (kind, x) {
        ("logical_not", Element::Int(x)) => Element::int(x.fixed()? == 0),
        ("abs", Element::Int(x)) => Element::Int(Size::fit(|batch| x.at(batch).checked_abs())?),
        (_, Element::Int(_)) => return None,
        ("isinf_v2", Element::Float(x)) => Element::int(x.is_infinite()),
        ("isnan_v2", Element::Float(x)) => Element::int(x.is_nan()),
        (_, Element::Float(x)) => Element::Float(match kind {
            "abs" => x.abs(),
            "ceil" => x.ceil(),
            "cos" => libm::cos(x),
            "exp" => libm::exp(x),
            "floor" => x.floor(),
            "log" => libm::log(x),
            "reciprocal" => 1.0 / x,
            "relu" if x < 0.0 => 0.0,
            "relu" => x,
            "rint" => x.round_ties_even(),
            "sin" => libm::sin(x),
            "sqrt" => x.sqrt(),
            _ => return None,
        }),
    })
}

fn fold_binary(kind: &str, x: Element, y: Element) -> Option<Element> {
    match (x, y) {
        (Element::Float(x), Element::Float(y)) => Some(match kind {
            "elementwise_add" => Element::Float(x + y),
            "elementwise_sub" => Element::Float(x - y),
            "elementwise_mul" => Element::Float(x * y),
            "elementwise_div" => Element::Float(x / y),
            "elementwise_pow" => Element::Float(libm::pow(x, y)),
            "elementwise_max" => Element::Float(if x > y || x.is_nan() { x } else { y }),
            "elementwise_min" => Element::Float(if x < y || x.is_nan() { x } else { y }),
            _ => Element::int(compare(kind, x, y)?),
        }),
        (Element::Int(x), Element::Int(y)) if !x.is_open() && !y.is_open() => {
            fold_integers(kind, x.base, y.base).map(Element::int)
        }
        (Element::Int(x), Element::Int(y)) => {
            // Two sizes that change order are equal at some batch size, which no probe need hit.
            let order = || Size::fit(|batch| Some(x.at(batch).cmp(&y.at(batch)) as i64));
            if kind == "equal" && order().is_none() {
                return None;
            }
            Size::fit(|batch| fold_integers(kind, x.at(batch), y.at(batch))).map(Element::Int)
        }
        _ => None,
    }
}

fn fold_integers(kind: &str, x: i64, y: i64) -> Option<i64> {
    match kind {
        "elementwise_add" => x.checked_add(y),
        "elementwise_sub" => x.checked_sub(y),
        "elementwise_mul" => x.checked_mul(y),
        "elementwise_div" => x.checked_div(y),
        "elementwise_mod" => x.checked_rem(y)?.checked_add(y)?.checked_rem(y),
        "elementwise_pow" => x.checked_pow(u32::try_from(y).ok()?),
        "elementwise_max" => Some(x.max(y)),
        "elementwise_min" => Some(x.min(y)),
        "bitwise_and" => Some(x & y),
        "bitwise_or" => Some(x | y),
        "bitwise_xor" => Some(x ^ y),
        "logical_and" => Some((x != 0 && y != 0).into()),
        "logical_or" => Some((x != 0 || y != 0).into()),
        "logical_xor" => Some(((x != 0) != (y != 0)).into()),
        _ => compare(kind, x, y).map(i64::from),
    }
}

fn compare<T: PartialOrd>(kind: &str, x: T, y: T) -> Option<bool> {
    match kind {
        "equal" => Some(x == y),
        "less_than" => Some(x < y),
        "less_equal" => Some(x <= y),
        "greater_than" => Some(x > y),
        "greater_equal" => Some(x >= y),
        _ => None,
    }
}
