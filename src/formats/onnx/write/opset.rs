//! Raises a model's opset to the first in which `QuantizeLinear` gives fp8 without a zero point.
//!
//! Most nodes mean the same there. These are the ones whose attributes became inputs, or changed their defaults.

use crate::error::{Error, Result};
use crate::formats::onnx::Model;
use crate::formats::onnx::wire::{AttributeProto, NodeProto, is_standard_domain};
use crate::ir::{Names, Tensor};

const OPSET: i64 = 21;
const IR_VERSION: i64 = 10;
const OLDEST: i64 = 11;

/// The opset from which these nodes take an attribute as their input at a position.
const BECAME_INPUTS: [(i64, &str, &str, usize); 5] = [
    (12, "Dropout", "ratio", 1),
    (13, "Squeeze Unsqueeze ReduceSum", "axes", 1),
    (13, "Split", "split", 1),
    (
        18,
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare",
        "axes",
        1,
    ),
    (20, "DFT", "axis", 2),
];

impl Model {
    pub(super) fn raise_opset(&mut self) -> Result<()> {
        let from = self.opset;
        self.header.ir_version = Some(self.header.ir_version().max(IR_VERSION));
        if from >= OPSET {
            return Ok(());
        }
        let has_changed = |node: &&NodeProto| {
            node.is_one_of("GroupNormalization")
                || from < 14 && node.is_one_of("BatchNormalization") && node.output.len() > 1
                || node
                    .attr("coordinate_transformation_mode")
                    .is_some_and(|mode| mode.s() == b"tf_half_pixel_for_nn")
        };
        let obstacle = match self.nodes().find(has_changed) {
            _ if from < OLDEST => Some(format!("the model has opset {from}")),
            node => node.map(|node| {
                format!("node `{}` ({}) would mean something else there", node.name(), node.op_type())
            }),
        };
        if let Some(obstacle) = obstacle {
            let message = format!("fp8 needs opset {OPSET}, and {obstacle}; export it again with that opset");
            return Err(Error::file(&self.path, message));
        }
        let node_names = self.nodes().map(NodeProto::name).collect();
        let mut raiser =
            Raiser { from, value_names: self.graph.all_values().collect(), node_names, nodes: Vec::new() };
        self.graph.visit_mut(&mut |graph| {
            std::mem::take(&mut graph.node).into_iter().for_each(|node| raiser.raise(node));
            graph.node = std::mem::take(&mut raiser.nodes);
        });
        // All calls have been inlined, and the functions would still be of the old opset.
        self.header.functions.clear();
        let standard = self.header.opset_import.iter_mut().filter(|set| is_standard_domain(set.domain()));
        standard.for_each(|set| set.version = Some(OPSET));
        self.opset = OPSET;
        Ok(())
    }
}

struct Raiser {
    from: i64,
    value_names: Names,
    node_names: Names,
    nodes: Vec<NodeProto>,
}

impl Raiser {
    fn raise(&mut self, mut node: NodeProto) {
        let from = self.from;
        let before = |opset: i64, kinds: &str, node: &NodeProto| from < opset && node.is_one_of(kinds);
        if before(20, "DFT", &node) && node.attr("axis").is_none() {
            node.attribute.push(AttributeProto::int("axis", 1));
        }
        for (opset, kinds, name, position) in BECAME_INPUTS {
            if before(opset, kinds, &node) {
                self.make_input(&mut node, name, position);
            }
        }
        if before(16, "RoiAlign", &node) {
            node.attribute.push(AttributeProto::text("coordinate_transformation_mode", "output_half_pixel"));
        }
        if before(18, "Split", &node) && node.input.get(1).is_none_or(String::is_empty) {
            node.input.truncate(1);
            node.attribute.push(AttributeProto::int("num_outputs", node.output.len() as i64));
        }
        if before(20, "GridSample", &node) {
            for mode in node.attribute.iter_mut().filter(|attr| attr.name() == "mode") {
                *mode =
                    AttributeProto::text("mode", String::from_utf8_lossy(mode.s()).trim_start_matches("bi"));
            }
        }
        let axis = node.attr("axis").map_or(1, AttributeProto::i);
        match (&node.input[..], &node.output[..]) {
            // These took all axes from `axis` on as one.
            ([input], [output]) if before(13, "Softmax LogSoftmax Hardmax", &node) && axis != -1 => {
                let (input, output) = (input.clone(), output.clone());
                let [rows, result, shape] =
                    ["rows", "flat", "shape"].map(|it| self.value_names.fresh(&format!("{output}.{it}")));
                let attribute = vec![AttributeProto::int("axis", axis)];
                self.push(NodeProto { attribute, ..NodeProto::new("Flatten", &[&input], &rows) });
                self.nodes.push(NodeProto {
                    input: vec![rows],
                    output: vec![result.clone()],
                    attribute: Vec::new(),
                    ..node
                });
                self.push(NodeProto::new("Shape", &[&input], &shape));
                self.push(NodeProto::new("Reshape", &[&result, &shape], &output));
            }
            _ => self.nodes.push(node),
        }
    }

    fn make_input(&mut self, node: &mut NodeProto, name: &str, position: usize) {
        let Some(place) = node.attribute.iter().position(|attr| attr.name() == name) else { return };
        let value = match node.attribute.remove(place) {
            attr if name == "ratio" => Tensor::from_f32(&[], &[attr.f()]),
            attr if name == "axis" => Tensor::from_i64(&[], &[attr.i()]),
            attr => Tensor::from_i64(&[attr.ints.len()], &attr.ints),
        };
        let input = self.value_names.fresh(&format!("{}.{name}", node.name()));
        let mut constant = NodeProto::new("Constant", &[], &input);
        constant.hold(&value.expect("it has a value for each element"));
        self.push(constant);
        node.input.resize(position, String::new());
        node.input.push(input);
    }

    fn push(&mut self, node: NodeProto) {
        let name = self.node_names.fresh(&format!("{}.{}", node.output[0], node.op_type()));
        self.nodes.push(NodeProto { name: Some(name), ..node });
    }
}
