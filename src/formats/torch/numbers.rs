//! Python's arithmetic on sizes.

use super::call::{Call, Item};
use crate::formats::import::Outcome;

const OF_TENSORS: &str = "aten.sym_size.int aten.sym_numel.default";
const OF_ONE: &str =
    "neg pos abs sym_float sym_int trunc floor ceil round sym_not sqrt _sym_sqrt _sym_log2 sym_sum";
const OF_TWO: &str =
    "add sub mul truediv floordiv mod pow sym_max sym_min eq ne lt le gt ge and_ or_ lshift rshift";

pub(super) fn has(target: &str) -> bool {
    [OF_TENSORS, OF_ONE, OF_TWO, "sym_ite"].iter().any(|list| list.split(' ').any(|known| known == target))
}

pub(super) fn compute(call: &Call) -> Outcome<Item> {
    let result = match (call.target(), &Vec::from_iter(call.items())[..]) {
        ("aten.sym_size.int", _) => Some(Item::Int(call.x()?.fixed_size(call.axis("dim", call.x()?)?)?)),
        ("aten.sym_numel.default", _) => {
            Some(Item::Int(call.x()?.shape.iter().map(|size| size.base).product()))
        }
        ("sym_ite", [test, yes, no]) => test.int().map(|test| Item::clone(if test != 0 { yes } else { no })),
        ("sym_sum", [Item::List(terms)]) => {
            terms.iter().try_fold(Item::Int(0), |sum, it| of_two("add", &sum, it))
        }
        (name, [x] | [x, Item::None]) => of_one(name, x),
        (name, [x, y]) => of_two(name, x, y),
        _ => None,
    };
    result.ok_or_else(|| "it has no result for these sizes".to_owned())
}

fn of_one(name: &str, x: &Item) -> Option<Item> {
    let whole = |round: fn(f64) -> f64| x.int().or(x.float().map(|it| round(it) as i64)).map(Item::Int);
    match (name, x) {
        ("neg", _) => of_two("sub", &Item::Int(0), x),
        ("abs", _) => of_two("sym_max", x, &of_one("neg", x)?),
        ("pos", _) => Some(x.clone()),
        ("sym_float", _) => x.float().map(Item::Float),
        ("sym_int" | "trunc", _) => whole(f64::trunc),
        ("floor", _) => whole(f64::floor),
        ("ceil", _) => whole(f64::ceil),
        ("round", _) => whole(f64::round_ties_even),
        ("sym_not", _) => x.int().map(|flag| Item::Bool(flag == 0)),
        ("sqrt" | "_sym_sqrt", _) => x.float().map(|it| Item::Float(it.sqrt())),
        ("_sym_log2", _) => x.float().map(|it| Item::Float(libm::log2(it))),
        _ => None,
    }
}

fn of_two(name: &str, x: &Item, y: &Item) -> Option<Item> {
    let (a, b) = (x.float()?, y.float()?);
    let comparisons =
        [("eq", a == b), ("ne", a != b), ("lt", a < b), ("le", a <= b), ("gt", a > b), ("ge", a >= b)];
    if let Some((_, holds)) = comparisons.into_iter().find(|(known, _)| *known == name) {
        return Some(Item::Bool(holds));
    }
    if let Some((a, b)) =
        x.int().zip(y.int()).filter(|&(_, b)| name != "truediv" && (name != "pow" || b >= 0))
    {
        let rest = || a.checked_rem(b)?.checked_add(b)?.checked_rem(b);
        return Some(Item::Int(match name {
            "add" => a.checked_add(b)?,
            "sub" => a.checked_sub(b)?,
            "mul" => a.checked_mul(b)?,
            "floordiv" => a.checked_sub(rest()?)?.checked_div(b)?,
            "mod" => rest()?,
            "pow" => a.checked_pow(b.try_into().ok()?)?,
            "sym_max" => a.max(b),
            "sym_min" => a.min(b),
            "and_" => a & b,
            "or_" => a | b,
            "lshift" => a.checked_shl(b.try_into().ok()?)?,
            "rshift" => a.checked_shr(b.try_into().ok()?)?,
            _ => return None,
        }));
    }
    Some(Item::Float(match name {
        "add" => a + b,
        "sub" => a - b,
        "mul" => a * b,
        "truediv" => a / b,
        "floordiv" => (a / b).floor(),
        "mod" => a - (a / b).floor() * b,
        "pow" => libm::pow(a, b),
        "sym_max" => a.max(b),
        "sym_min" => a.min(b),
        _ => return None,
    }))
}
