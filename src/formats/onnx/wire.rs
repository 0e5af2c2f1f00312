//! The protobuf messages, and their decoding within the limits.

use bytes::Bytes;
use prost::Message;

use crate::formats::limits;

include!(concat!(env!("OUT_DIR"), "/onnx.rs"));

/// Whether the bytes start as every model does: with a small IR version, then another of the model's fields.
pub(in crate::formats) fn is_model(bytes: &[u8]) -> bool {
    matches!(bytes, [0x08, 1..=63, 0x12 | 0x1A | 0x22 | 0x28 | 0x32 | 0x3A | 0x42, ..])
}

pub(super) fn damaged(what: impl std::fmt::Display) -> String {
    format!("this ONNX model is truncated or damaged: {what}; export it again")
}

/// Decodes a model. Its `raw_data` fields share `bytes`.
pub(super) fn decode(bytes: &Bytes) -> Result<ModelProto, String> {
    limits::ONNX_FIELDS.check(count_fields(bytes, Kind::Model, 0))?;
    ModelProto::decode(bytes.clone()).map_err(|_| damaged("it cannot be decoded"))
}

/// The messages that hold other messages, or lists.
#[derive(Clone, Copy)]
enum Kind {
    Model,
    Graph,
    Function,
    Node,
    Attribute,
    Sparse,
    Value,
    Type,
    TensorType,
    Flat,
}

impl Kind {
    fn of_field(self, number: u64) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6 | 11) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22 | 23) => Self::Sparse,
            (Self::Graph, 11..=13) | (Self::Function, 12) => Self::Value,
            (Self::Value, 2) | (Self::Attribute, 14 | 15) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::Graph, 5) | (Self::Attribute, 5 | 10) | (Self::Sparse, 1 | 2) | (Self::TensorType, 2) => {
                Self::Flat
            }
            _ => return None,
        })
    }
}

/// Counts messages and texts without allocating: two bytes in the file can take hundreds once decoded.
/// Damage is left for the decoder to find.
fn count_fields(mut bytes: &[u8], kind: Kind, depth: usize) -> usize {
    // The decoder refuses anything deeper.
    const DEEPEST: usize = 100;
    let mut count = 0;
    while let Ok(key) = prost::encoding::decode_varint(&mut bytes) {
        let length = match key & 7 {
            0 => prost::encoding::decode_varint(&mut bytes).ok().map(|_| 0),
            1 => Some(8),
            2 => prost::decode_length_delimiter(&mut bytes).ok(),
            // The start or end of a group. No model has one, but the decoder would read on behind it.
            3 | 4 => Some(0),
            5 => Some(4),
            _ => None,
        };
        let Some(field) = length.and_then(|length| bytes.split_off(..length)) else { break };
        if key & 7 == 2 {
            let inner = kind.of_field(key >> 3).filter(|_| depth < DEEPEST);
            count += 1 + inner.map_or(0, |inner| count_fields(field, inner, depth + 1));
        }
    }
    count
}

impl NodeProto {
    /// A standard node without a name or attributes.
    pub fn new(kind: &str, inputs: &[&str], output: &str) -> Self {
        let input = inputs.iter().map(|&name| name.to_owned()).collect();
        Self { op_type: Some(kind.to_owned()), input, output: vec![output.to_owned()], ..Self::default() }
    }

    pub fn attr(&self, name: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|attr| attr.name() == name)
    }

    /// Whether ONNX itself defines the node's type.
    pub fn is_standard(&self) -> bool {
        is_standard_domain(self.domain())
    }

    /// Whether it is a standard node of one of these types, which have spaces between them.
    pub fn is_one_of(&self, kinds: &str) -> bool {
        self.is_standard() && kinds.split(' ').any(|kind| kind == self.op_type())
    }
}

impl AttributeProto {
    /// `kind` is ONNX's number for the field that holds the value.
    fn named(name: &str, kind: i32) -> Self {
        Self { name: Some(name.to_owned()), kind: Some(kind), ..Self::default() }
    }

    pub fn int(name: &str, value: i64) -> Self {
        Self { i: Some(value), ..Self::named(name, 2) }
    }

    pub fn text(name: &str, value: &str) -> Self {
        Self { s: Some(value.as_bytes().to_vec().into()), ..Self::named(name, 3) }
    }

    pub fn tensor(name: &str, value: Box<TensorProto>) -> Self {
        Self { t: Some(value), ..Self::named(name, 4) }
    }
}

pub(super) fn is_standard_domain(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

impl ValueInfoProto {
    pub fn tensor_type(&self) -> Option<&TensorTypeProto> {
        self.ty.as_ref()?.tensor_type.as_ref()
    }
}
