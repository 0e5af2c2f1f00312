//! A call of an operator, with the values of its arguments.

use std::cell::RefCell;

use super::export::Node;
use crate::collections::HashSet;
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Element, Value, wrap_axis};
use crate::ir::DType;

/// Arguments that say where or how a result is stored. The result's type tells the rest.
const OF_STORAGE: [&str; 9] = [
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "implicit",
    "half_to_float",
    "cudnn_enabled",
];

#[derive(Debug, Clone)]
pub(super) enum Item {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Item>),
    Tensor(Value),
}

impl Item {
    pub fn int(&self) -> Option<i64> {
        match *self {
            Self::Int(number) => Some(number),
            Self::Bool(flag) => Some(flag.into()),
            _ => None,
        }
    }

    pub fn float(&self) -> Option<f64> {
        if let Self::Float(number) = self { Some(*number) } else { self.int().map(|number| number as f64) }
    }

    pub fn tensor(&self) -> Option<&Value> {
        if let Self::Tensor(value) = self { Some(value) } else { None }
    }
}

pub(super) struct Call<'a> {
    node: &'a Node,
    items: Vec<(&'a str, Item)>,
    trained: &'a HashSet<String>,
    /// An argument that no rule has looked at would be lost in silence.
    read: RefCell<Vec<&'a str>>,
}

impl<'a> Call<'a> {
    pub fn new(node: &'a Node, items: Vec<(&'a str, Item)>, trained: &'a HashSet<String>) -> Self {
        Self { node, items, trained, read: RefCell::default() }
    }

    pub fn target(&self) -> &str {
        &self.node.target
    }

    /// The operator without its namespace and overload, such as `add`.
    pub fn name(&self) -> &str {
        self.node.target.split('.').nth(1).unwrap_or_default()
    }

    pub fn is_without_autocast(&self) -> bool {
        self.node.without_autocast
    }

    pub fn check_all_read(&self) -> Outcome<()> {
        let is_unread = |name: &&String| {
            !OF_STORAGE.contains(&name.as_str()) && !self.read.borrow().contains(&name.as_str())
        };
        let unread = self.node.arguments.keys().find(is_unread);
        unread.map_or(Ok(()), |name| {
            Err(format!("halfpass does not translate its argument `{name}`; leave that out"))
        })
    }

    /// The dtype of the first result.
    pub fn dtype(&self) -> Outcome<DType> {
        self.dtype_of(0)
    }

    pub fn dtype_of(&self, result: usize) -> Outcome<DType> {
        self.node.results.get(result).ok_or("it has too few results")?.dtype()
    }

    pub fn has_gradient(&self, value: &Value) -> bool {
        self.trained.contains(&value.name)
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().map(|(_, item)| item)
    }

    /// [`Item::None`] also if the overload has no such argument.
    pub fn item(&self, name: &str) -> &Item {
        let Some((own, item)) = self.items.iter().find(|(own, _)| *own == name) else { return &Item::None };
        self.read.borrow_mut().push(own);
        item
    }

    /// Says that these arguments change nothing here.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.item(name));
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(self.item(name), Item::None)
    }

    fn typed<'s, T>(&'s self, name: &str, what: &str, read: impl Fn(&'s Item) -> Option<T>) -> Outcome<T> {
        read(self.item(name)).ok_or_else(|| format!("its `{name}` must be {what}"))
    }

    pub fn tensor(&self, name: &str) -> Outcome<&Value> {
        self.typed(name, "a tensor", Item::tensor)
    }

    pub fn optional(&self, name: &str) -> Option<&Value> {
        self.item(name).tensor()
    }

    /// The tensor that is the first argument, whatever the schema calls that.
    pub fn x(&self) -> Outcome<&Value> {
        self.tensor(self.node.arguments.keys().next().map_or("self", String::as_str))
    }

    pub fn list(&self, name: &str) -> Outcome<&[Item]> {
        self.typed(name, "a list", |item| if let Item::List(items) = item { Some(&items[..]) } else { None })
    }

    pub fn tensors(&self, name: &str) -> Outcome<Vec<&Value>> {
        let tensors: Option<_> = self.list(name)?.iter().map(Item::tensor).collect();
        tensors.ok_or_else(|| format!("its `{name}` must be tensors"))
    }

    pub fn int(&self, name: &str) -> Outcome<i64> {
        self.typed(name, "a whole number", Item::int)
    }

    pub fn int_or(&self, name: &str, default: i64) -> Outcome<i64> {
        if self.has(name) { self.int(name) } else { Ok(default) }
    }

    pub fn float(&self, name: &str) -> Outcome<f64> {
        self.typed(name, "a number", Item::float)
    }

    pub fn float_or(&self, name: &str, default: f64) -> Outcome<f64> {
        if self.has(name) { self.float(name) } else { Ok(default) }
    }

    pub fn flag(&self, name: &str) -> bool {
        self.item(name).int().is_some_and(|flag| flag != 0)
    }

    pub fn text(&self, name: &str) -> &str {
        if let Item::Text(text) = self.item(name) { text } else { "" }
    }

    /// A list, of which one number is the short form, and `None` the empty one.
    pub fn ints(&self, name: &str) -> Outcome<Vec<i64>> {
        self.typed(name, "whole numbers", |item| match item {
            Item::None => Some(Vec::new()),
            Item::List(items) => items.iter().map(Item::int).collect(),
            item => item.int().map(|number| vec![number]),
        })
    }

    pub fn sizes(&self, name: &str) -> Outcome<Vec<Size>> {
        Ok(self.ints(name)?.into_iter().map(Size::from).collect())
    }

    /// An axis of `x`. A 0-D tensor is taken to have one.
    pub fn axis(&self, name: &str, x: &Value) -> Outcome<usize> {
        wrap_axis(self.int(name)?, x.rank().max(1))
    }

    /// The axes of `x` that `dim` names, in order; all if it names none.
    pub fn axes(&self, x: &Value) -> Outcome<Vec<usize>> {
        let named = self.ints("dim")?;
        if named.is_empty() || x.rank() == 0 {
            return Ok((0..x.rank()).collect());
        }
        let mut axes: Vec<usize> = named.into_iter().map(|axis| x.axis(axis)).collect::<Outcome<_>>()?;
        axes.sort_unstable();
        Ok(axes)
    }

    /// A tensor or a number, as a tensor of this dtype.
    pub fn operand(&self, graph: &mut Graph, name: &str, dtype: DType) -> Outcome<Value> {
        match self.item(name) {
            Item::Tensor(value) => graph.cast(value, dtype),
            Item::Float(number) => graph.number(dtype, *number),
            _ => graph.constant(dtype, &[], &[Element::int(self.int(name)?)]),
        }
    }

    /// The first argument in the dtype of the result.
    pub fn promoted(&self, graph: &mut Graph) -> Outcome<Value> {
        graph.cast(self.x()?, self.dtype()?)
    }
}
