//! A model as its file has it, with the external data that belongs to it.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;

use super::scopes::FileNames;
use super::tensor::stored;
use super::wire::{self, GraphProto, ModelProto, NodeProto, TensorProto, damaged};
use crate::error::{Error, Result};
use crate::formats::input::folder_of;
use crate::formats::limits::{self, excerpt};
use crate::formats::{Source, json, read_bytes};
use crate::ir::Tensor;

/// The opset that a model without any standard node counts as having.
const NO_OPSET: i64 = 13;

/// An ONNX model, unchanged but that all its nodes and values have names of their own.
#[derive(Debug, Clone)]
pub(crate) struct Model {
    pub(super) path: PathBuf,
    /// Everything but the main graph.
    pub(super) header: ModelProto,
    pub(super) graph: GraphProto,
    /// The version of the standard ops.
    pub(super) opset: i64,
    pub(super) file_names: FileNames,
    /// For each node that came out of a function, by its name: the outermost call.
    pub(super) callers: HashMap<String, Arc<NodeProto>>,
    /// The external files that have been opened, by their `location`.
    files: Arc<Mutex<HashMap<String, Bytes>>>,
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        Self::of_source(&Source::open(path)?)
    }

    pub(in crate::formats) fn of_source(source: &Source) -> Result<Self> {
        Self::decode(source.path, &source.bytes).map_err(|message| {
            let misnamed = json::is_object(&source.bytes);
            let message = if misnamed { "this is JSON, not an ONNX model; name it .json" } else { &message };
            Error::file(source.path, message)
        })
    }

    fn decode(path: &Path, bytes: &Bytes) -> Result<Self, String> {
        let mut header = wire::decode(bytes)?;
        let mut graph = header.graph.take().ok_or_else(|| damaged("it has no graph"))?;
        limits::OPS.check(graph.node.len())?;
        let imports =
            header.opset_import.iter().chain(header.functions.iter().flat_map(|it| &it.opset_import));
        let standard = imports.clone().find(|set| wire::is_standard_domain(set.domain()));
        let needs_none = imports.count() > 0 && !graph.all_nodes().any(NodeProto::is_standard);
        let opset = standard.map(|set| set.version()).or(needs_none.then_some(NO_OPSET));
        let (opset, mut file_names) =
            (opset.ok_or_else(|| damaged("it names no opset"))?, FileNames::default());
        file_names.make_unique(&mut graph);
        Ok(Self {
            path: path.to_owned(),
            header,
            graph,
            opset,
            file_names,
            callers: HashMap::new(),
            files: Arc::default(),
        })
    }

    /// The nodes of the main graph in the file's order, then those of their bodies.
    pub(super) fn nodes(&self) -> impl Iterator<Item = &NodeProto> {
        self.graph.all_nodes()
    }

    /// The initializers of the main graph and of all bodies.
    pub(super) fn initializers(&self) -> impl Iterator<Item = &TensorProto> {
        self.graph.all_graphs().into_iter().flat_map(|graph| &graph.initializer)
    }

    /// The values that no node computes: inputs, initializers and the results of `Constant` nodes.
    pub(super) fn stored(&self) -> impl Iterator<Item = &str> {
        let constants = self.nodes().filter(|node| node.is_one_of("Constant")).flat_map(|node| &node.output);
        self.graph.all_graphs().into_iter().flat_map(GraphProto::given).chain(constants.map(String::as_str))
    }

    /// The value of an initializer or a tensor attribute. It shares the file's memory where it can.
    pub(super) fn tensor(&self, proto: &TensorProto) -> Result<Tensor> {
        let failed = |message: String| self.tensor_error(proto, message);
        let code = proto.data_type();
        let stored =
            stored(code).ok_or_else(|| failed(format!("halfpass lacks its element type, {code}")))?;
        let bytes =
            if proto.is_external() { self.external_bytes(proto)? } else { proto.inline_bytes(stored) };
        let shape = proto.shape().map_err(failed)?;
        let needed = stored.bytes_in(&shape).map_err(failed)?;
        if bytes.len() != needed {
            return Err(failed(format!("it has {} bytes, but its shape needs {needed}", bytes.len())));
        }
        stored.tensor(&shape, bytes).map_err(failed)
    }

    /// The value of a `Constant` node; none for other nodes, and for text and sparse values.
    pub(super) fn constant(&self, node: &NodeProto) -> Result<Option<Tensor>> {
        let (true, "Constant", [attr]) = (node.is_standard(), node.op_type(), &node.attribute[..]) else {
            return Ok(None);
        };
        match (attr.name(), &attr.t) {
            ("value", Some(proto)) if stored(proto.data_type()).is_some() => self.tensor(proto).map(Some),
            ("value_float", _) => Tensor::from_f32(&[], &[attr.f()]).map(Some),
            ("value_floats", _) => Tensor::from_f32(&[attr.floats.len()], &attr.floats).map(Some),
            ("value_int", _) => Tensor::from_i64(&[], &[attr.i()]).map(Some),
            ("value_ints", _) => Tensor::from_i64(&[attr.ints.len()], &attr.ints).map(Some),
            _ => Ok(None),
        }
    }

    /// The bytes of an external tensor of any element type.
    pub(super) fn external_bytes(&self, proto: &TensorProto) -> Result<Bytes> {
        let failed = |message: String| self.tensor_error(proto, message);
        let location = proto.external("location").unwrap_or_default();
        let file = self.external_file(location).map_err(failed)?;
        let number = |key: &str| {
            let parse = |text: &str| text.parse().map_err(|_| failed(format!("its {key} is not a size")));
            proto.external(key).map(parse).transpose()
        };
        let offset: usize = number("offset")?.unwrap_or(0);
        let by_shape = || stored(proto.data_type())?.bytes_in(&proto.shape().ok()?).ok();
        let length = number("length")?.or_else(by_shape).unwrap_or(file.len().saturating_sub(offset));
        match offset.checked_add(length).filter(|&end| end <= file.len()) {
            Some(end) => Ok(file.slice(offset..end)),
            None => Err(failed(format!(
                "it needs {length} bytes from byte {offset} of `{}`, which has {}; copy that file again",
                excerpt(location),
                file.len()
            ))),
        }
    }

    fn external_file(&self, location: &str) -> Result<Bytes, String> {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bytes) = files.get(location) {
            return Ok(bytes.clone());
        }
        let path = inside(folder_of(&self.path), location)?;
        let bytes = read_bytes(&path, limits::TENSOR_FILE_BYTES).map_err(|error| error.to_string())?;
        files.insert(location.to_owned(), bytes.clone());
        Ok(bytes)
    }

    /// The message of one of its errors, for a caller that names the file itself.
    pub(super) fn without_path(&self, error: &Error) -> String {
        error.message.strip_prefix(&format!("{}: ", self.path.display())).unwrap_or(&error.message).to_owned()
    }

    fn tensor_error(&self, proto: &TensorProto, message: String) -> Error {
        Error::file(&self.path, format!("tensor `{}`: {message}", excerpt(proto.name())))
    }
}

/// The file that `location` names, if it is a plain file in `folder` or below, once links are followed.
fn inside(folder: &Path, location: &str) -> Result<PathBuf, String> {
    let shown = excerpt(location);
    let outside = || {
        format!(
            "its external data, `{shown}`, lies outside the model's folder; put the file itself beside the model"
        )
    };
    let is_plain = |part: Component| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(is_plain) {
        return Err(outside());
    }
    let missing = |error| format!("cannot read its external data, `{shown}`, beside the model: {error}");
    let path = folder.join(location).canonicalize().map_err(missing)?;
    if !path.starts_with(folder.canonicalize().map_err(missing)?) {
        return Err(outside());
    }
    if path.is_file() { Ok(path) } else { Err(format!("its external data, `{shown}`, is not a file")) }
}
