//! Quantises the inputs of matmuls to E4M3, with the standard `QuantizeLinear` and `DequantizeLinear`.
//!
//! Such a node computes in fp32 on what they give, and its result is rounded once: that is the recipe's arithmetic.

use bytes::Bytes;

use super::retype::cast;
use crate::collections::{HashMap, HashSet};
use crate::error::Result;
use crate::formats::onnx::Model;
use crate::formats::onnx::wire::{AttributeProto, GraphProto, NodeProto, TensorProto};
use crate::ir::{DType, Names, NarrowFormat, Tensor};

const FORMAT: NarrowFormat = NarrowFormat::E4M3;
/// ONNX's number for it.
const FLOAT8E4M3FN: i32 = 17;

/// A node to quantise.
pub(crate) struct Fp8Layer {
    /// Which of its first two inputs is the weight.
    pub weight: usize,
    /// The largest magnitude that the other one is expected to have.
    pub amax: f32,
    /// What the node computes in so far.
    pub dtype: DType,
}

impl Model {
    /// Edits the nodes of the main graph that `layers` names. Weights that only they read are then stored as fp8 alone.
    pub fn quantise(&mut self, layers: &HashMap<&str, Fp8Layer>) -> Result<()> {
        self.raise_opset()?;
        let graph = &self.graph;
        let mut editor = Editor {
            model: self,
            writers: graph
                .node
                .iter()
                .flat_map(|node| node.output.iter().map(move |it| (it.as_str(), node)))
                .collect(),
            value_names: graph.all_values().collect(),
            node_names: graph.all_nodes().map(NodeProto::name).collect(),
            nodes: Vec::new(),
            initializers: Vec::new(),
            made: HashMap::default(),
            replaced: HashSet::default(),
        };
        for node in &graph.node {
            match layers.get(node.name()) {
                Some(layer) => editor.layer(node, layer)?,
                None => editor.nodes.push(node.clone()),
            }
        }
        let Editor { nodes, initializers, replaced, .. } = editor;
        self.graph.node = nodes;
        self.graph.initializer.extend(initializers);
        drop_unread(&mut self.graph, &replaced);
        Ok(())
    }
}

struct Editor<'a> {
    model: &'a Model,
    writers: HashMap<&'a str, &'a NodeProto>,
    value_names: Names,
    node_names: Names,
    nodes: Vec<NodeProto>,
    initializers: Vec<TensorProto>,
    /// What each value is once it has been through fp8.
    made: HashMap<&'a str, String>,
    /// The values that an fp8 weight stands for.
    replaced: HashSet<String>,
}

impl<'a> Editor<'a> {
    fn layer(&mut self, old: &'a NodeProto, layer: &Fp8Layer) -> Result<()> {
        let mut node = old.clone();
        for (position, value) in old.input.iter().enumerate().filter(|(_, value)| !value.is_empty()) {
            node.input[position] = match self.made.get(value.as_str()) {
                _ if position > 1 => self.widened(value, layer.dtype),
                Some(made) => made.clone(),
                None => {
                    let made = match position == layer.weight {
                        true => self.weight(value, layer.dtype)?,
                        false => self.activation(value, layer)?,
                    };
                    self.made.insert(value, made.clone());
                    made
                }
            };
        }
        let Some(output) = old.output.first().filter(|_| layer.dtype != DType::Fp32) else {
            self.nodes.push(node);
            return Ok(());
        };
        node.output[0] = self.value_names.fresh(&format!("{output}.fp32"));
        let rounding = cast(&node.output[0], output, layer.dtype);
        self.nodes.push(node);
        self.push(rounding);
        Ok(())
    }

    fn activation(&mut self, value: &str, layer: &Fp8Layer) -> Result<String> {
        let scale = self.constant(&format!("{value}.scale"), 1.0 / multiplier(layer.amax))?;
        let wide = self.widened(value, layer.dtype);
        Ok(self.round_trip(value, &wide, &scale))
    }

    fn weight(&mut self, value: &str, dtype: DType) -> Result<String> {
        let Some(tensor) = self.stored(value)? else {
            // The graph computes it, and so its scale too.
            let wide = self.widened(value, dtype);
            let largest = self.constant(&format!("{value}.largest"), FORMAT.largest())?;
            let least = self.constant(&format!("{value}.least"), f32::MIN_POSITIVE)?;
            let magnitudes = self.apply("Abs", &[&wide], &format!("{value}.magnitudes"), None);
            let amax =
                self.apply("ReduceMax", &[&magnitudes], &format!("{value}.amax"), Some(("keepdims", 0)));
            let scale = self.apply("Div", &[&amax, &largest], &format!("{value}.ratio"), None);
            let scale = self.apply("Max", &[&scale, &least], &format!("{value}.scale"), None);
            return Ok(self.round_trip(value, &wide, &scale));
        };
        let tensor = tensor.cast(dtype);
        let multiplier = multiplier(tensor.values().fold(0.0, |most, it| (it.abs() as f32).max(most)));
        let codes = Bytes::from_iter(tensor.values().map(|it| FORMAT.encode(it as f32 * multiplier)));
        let name = self.value_names.fresh(&format!("{value}.fp8"));
        self.initializers.push(TensorProto {
            name: Some(name.clone()),
            dims: tensor.shape().iter().map(|&size| size as i64).collect(),
            data_type: Some(FLOAT8E4M3FN),
            raw_data: Some(codes),
            ..TensorProto::default()
        });
        let scale = self.constant(&format!("{value}.scale"), 1.0 / multiplier)?;
        Ok(self.apply("DequantizeLinear", &[&name, &scale], &format!("{value}.dequantised"), None))
    }

    /// The elements of a value that the file holds, perhaps transposed or in another dtype.
    fn stored(&mut self, value: &str) -> Result<Option<Tensor>> {
        let (model, is_fed) = (self.model, self.model.graph.input.iter().any(|input| input.name() == value));
        let initializer = model.graph.initializer.iter().find(|it| it.name() == value).filter(|_| !is_fed);
        let tensor = match (initializer, self.writers.get(value).copied()) {
            (Some(proto), _) => Some(model.tensor(proto)?),
            (_, Some(node)) if node.is_one_of("Constant") => model.constant(node)?,
            (_, Some(node @ NodeProto { input, .. }))
                if node.is_one_of("Identity Cast Transpose") && input.len() == 1 =>
            {
                let swaps = node.attr("perm").is_none_or(|order| order.ints == [1, 0]);
                match self.stored(&input[0])? {
                    Some(matrix) if node.op_type() != "Transpose" => Some(matrix),
                    Some(matrix) if matrix.shape().len() == 2 && swaps => Some(transposed(&matrix)?),
                    _ => None,
                }
            }
            _ => None,
        };
        let tensor = tensor.filter(|tensor| tensor.dtype().is_float());
        self.replaced.extend(tensor.as_ref().map(|_| value.to_owned()));
        Ok(tensor)
    }

    fn round_trip(&mut self, value: &str, wide: &str, scale: &str) -> String {
        // With a zero point in place of this, onnxruntime would drop a ReLU that comes before.
        let to_fp8 = Some(("output_dtype", FLOAT8E4M3FN.into()));
        let codes = self.apply("QuantizeLinear", &[wide, scale], &format!("{value}.fp8"), to_fp8);
        self.apply("DequantizeLinear", &[&codes, scale], &format!("{value}.dequantised"), None)
    }

    fn widened(&mut self, value: &str, dtype: DType) -> String {
        if dtype == DType::Fp32 {
            return value.to_owned();
        }
        let wide = self.value_names.fresh(&format!("{value}.fp32"));
        self.push(cast(value, &wide, DType::Fp32));
        wide
    }

    fn constant(&mut self, stem: &str, value: f32) -> Result<String> {
        let name = self.value_names.fresh(stem);
        self.initializers.push(TensorProto::of(&name, &Tensor::from_f32(&[], &[value])?));
        Ok(name)
    }

    fn apply(&mut self, kind: &str, inputs: &[&str], stem: &str, attr: Option<(&str, i64)>) -> String {
        let output = self.value_names.fresh(stem);
        let attribute = Vec::from_iter(attr.map(|(name, value)| AttributeProto::int(name, value)));
        self.push(NodeProto { attribute, ..NodeProto::new(kind, inputs, &output) });
        output
    }

    fn push(&mut self, node: NodeProto) {
        let name = self.node_names.fresh(&format!("{}.{}", node.output[0], node.op_type()));
        self.nodes.push(NodeProto { name: Some(name), ..node });
    }
}

/// What takes `amax` to the format's largest number.
fn multiplier(amax: f32) -> f32 {
    if amax == 0.0 { 1.0 } else { (FORMAT.largest() / amax).min(f32::MAX) }
}

fn transposed(matrix: &Tensor) -> Result<Tensor> {
    let (rows, columns, size) = (matrix.shape()[0], matrix.shape()[1], matrix.dtype().size());
    let element = |place: usize| &matrix.bytes()[(place % rows * columns + place / rows) * size..][..size];
    Tensor::from_bytes(
        matrix.dtype(),
        &[columns, rows],
        (0..matrix.len()).flat_map(element).copied().collect(),
    )
}

/// Removes those of `candidates` that nothing reads any more, with the nodes that write them.
fn drop_unread(graph: &mut GraphProto, candidates: &HashSet<String>) {
    loop {
        let outputs = graph.all_graphs().into_iter().flat_map(|graph| &graph.output).map(|it| it.name());
        let read: HashSet<&str> =
            graph.all_nodes().flat_map(|node| &node.input).map(String::as_str).chain(outputs).collect();
        let unread = graph.defined().filter(|name| candidates.contains(*name) && !read.contains(name));
        let unread: HashSet<String> = unread.map(str::to_owned).collect();
        if unread.is_empty() {
            return;
        }
        graph.node.retain(|node| !node.output.iter().any(|name| unread.contains(name)));
        graph.initializer.retain(|tensor| !unread.contains(tensor.name()));
        graph.value_info.retain(|info| !unread.contains(info.name()));
    }
}
