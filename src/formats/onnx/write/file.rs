//! Writes a model, with its large tensors in a file beside it where they need one.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use prost::Message;

use crate::error::{Error, Result};
use crate::formats::Outputs;
use crate::formats::input::folder_of;
use crate::formats::onnx::Model;
use crate::formats::onnx::wire::{Entry, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto};
use crate::formats::output::is_stream;

/// A model that came as one file stays one file up to this size.
const ONE_FILE_BYTES: usize = 1 << 30;
/// Protobuf's own limit.
const MESSAGE_BYTES: usize = i32::MAX as usize;
/// Smaller tensors stay in the model, where shape inference can read them.
const EXTERNAL_FROM_BYTES: usize = 1024;
/// Runtimes can map a tensor that starts on a page.
const PAGE_BYTES: usize = 4096;

impl Model {
    /// The external files that the model refers to, with links resolved.
    pub fn data_files(&self) -> Vec<PathBuf> {
        let mut locations = Vec::new();
        for proto in tensors(&mut self.whole()).into_iter().filter(|proto| proto.is_external()) {
            locations.extend(proto.external("location").map(str::to_owned));
        }
        locations.sort();
        locations.dedup();
        let resolved = |location: &String| folder_of(&self.path).join(location).canonicalize().ok();
        locations.iter().filter_map(resolved).collect()
    }

    /// Writes the model, and leaves the files in `spared` as they are.
    ///
    /// Large tensors go to a file beside it if the model is large, or came with such files.
    pub fn write(&self, path: &Path, spared: &[PathBuf]) -> Result<()> {
        let is_spared = |path: &Path| path.canonicalize().is_ok_and(|path| spared.contains(&path));
        if is_spared(path) {
            return Err(Error::file(path, "this file holds the model's external data; give another"));
        }
        let mut model = self.whole();
        for proto in tensors(&mut model).into_iter().filter(|proto| proto.is_external()) {
            proto.raw_data = Some(self.external_bytes(proto)?);
            (proto.data_location, proto.external_data) = (None, Vec::new());
        }
        let mut outputs = Outputs::default();
        if (!spared.is_empty() || model.encoded_len() > ONE_FILE_BYTES) && !is_stream(path) {
            let Some(name) = path.file_name().and_then(|name| name.to_str()) else {
                return Err(Error::file(
                    path,
                    "ONNX can name its external data only in UTF-8; give another name",
                ));
            };
            let (mut location, mut number) = (format!("{name}.data"), 0);
            while is_spared(&path.with_file_name(&location)) {
                number += 1;
                location = format!("{name}.{number}.data");
            }
            let parts = move_out(&mut model, &location);
            if !parts.is_empty() {
                outputs.stage(&path.with_file_name(location), |out| write_parts(out, &parts))?;
            }
        }
        if model.encoded_len() > MESSAGE_BYTES {
            let message =
                "it would pass ONNX's limit of 2 GiB for one file; write it to a folder, not a stream";
            return Err(Error::file(path, message));
        }
        outputs.stage(path, |out| out.write_all(&model.encode_to_vec()))?;
        outputs.commit()
    }

    fn whole(&self) -> ModelProto {
        let mut graph = self.graph.clone();
        self.file_names.restore(&mut graph);
        ModelProto { graph: Some(graph), ..self.header.clone() }
    }
}

/// Points the large tensors at `location`, and returns their bytes, each with its offset there.
fn move_out(model: &mut ModelProto, location: &str) -> Vec<(usize, Bytes)> {
    let (mut parts, mut end) = (Vec::new(), 0_usize);
    for proto in tensors(model) {
        let Some(bytes) = proto.raw_data.take_if(|bytes| bytes.len() >= EXTERNAL_FROM_BYTES) else {
            continue;
        };
        let offset = end.next_multiple_of(PAGE_BYTES);
        end = offset + bytes.len();
        let entry = |key: &str, value: String| Entry { key: Some(key.to_owned()), value: Some(value) };
        proto.data_location = Some(1);
        proto.external_data = vec![
            entry("location", location.to_owned()),
            entry("offset", offset.to_string()),
            entry("length", bytes.len().to_string()),
        ];
        parts.push((offset, bytes));
    }
    parts
}

fn write_parts(out: &mut dyn Write, parts: &[(usize, Bytes)]) -> io::Result<()> {
    let mut end = 0;
    for (offset, bytes) in parts {
        out.write_all(&[0; PAGE_BYTES][..offset - end])?;
        out.write_all(bytes)?;
        end = offset + bytes.len();
    }
    Ok(())
}

/// Every tensor of a model: in its graphs, its attributes and its functions.
fn tensors(model: &mut ModelProto) -> Vec<&mut TensorProto> {
    let mut graphs: Vec<&mut GraphProto> = model.graph.iter_mut().collect();
    let mut nodes: Vec<&mut NodeProto> = model.functions.iter_mut().flat_map(|it| &mut it.node).collect();
    let (mut dense, mut sparse) = (Vec::new(), Vec::<&mut SparseTensorProto>::new());
    while !graphs.is_empty() {
        for graph in std::mem::take(&mut graphs) {
            dense.extend(&mut graph.initializer);
            sparse.extend(&mut graph.sparse_initializer);
            nodes.extend(&mut graph.node);
        }
        for attr in nodes.drain(..).flat_map(|node| &mut node.attribute) {
            dense.extend(attr.t.as_deref_mut().into_iter().chain(&mut attr.tensors));
            sparse.extend(attr.sparse_tensor.as_deref_mut().into_iter().chain(&mut attr.sparse_tensors));
            graphs.extend(attr.g.as_deref_mut().into_iter().chain(&mut attr.graphs));
        }
    }
    dense.extend(sparse.into_iter().flat_map(|it| it.values.iter_mut().chain(&mut it.indices)));
    dense
}
