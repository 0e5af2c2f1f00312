//! Where each op was made, from the labels that both of Paddle's formats have.

use std::sync::Arc;

use super::wire::OpDesc;
use crate::collections::HashMap;
use crate::formats::stack;
use crate::ir::{Block, GRAD, Op, Place, Role};

/// `texts` gives the strings of an attribute. `struct_name` is the path of the layers' classes, such as
/// `/Net/Block_1/Linear/`, and `op_namescope` that of the user's `name_scope`s.
pub(in crate::formats) fn place<'a>(texts: impl Fn(&str) -> Vec<&'a str>) -> Option<Arc<Place>> {
    let path = |name: &str| {
        let path = texts(name).first()?.trim_matches('/').replace('/', ".");
        (!path.is_empty()).then_some(path)
    };
    let module = path("struct_name").or_else(|| path("op_namescope"));
    let source = stack::source(texts("op_callstack").into_iter().flat_map(str::lines));
    Place { module, source, aten: None }.shared()
}

pub(super) fn of_desc(desc: &OpDesc) -> Option<Arc<Place>> {
    place(|name| {
        let attr = desc.attrs.iter().rev().find(|attr| attr.name() == name);
        let texts = attr.into_iter().flat_map(|attr| attr.text.iter().chain(&attr.texts));
        texts.filter_map(|text| str::from_utf8(text).ok()).collect()
    })
}

/// Paddle copies labels to gradient ops, but not to plain ones such as `scale` and `sum`. One that reads the gradient
/// of a variable gets the place of the op that wrote the variable.
pub(super) fn label_gradients(block: &mut Block) {
    let mut writers: HashMap<String, Arc<Place>> = HashMap::default();
    let mut label = |op: &mut Op| match (&op.place, op.role) {
        (Some(place), Role::Forward) => {
            writers.extend(op.outputs.names().map(|name| (name.to_owned(), Arc::clone(place))));
        }
        (None, Role::Backward) => {
            op.place = op.inputs.names().find_map(|name| writers.get(name.split_once(GRAD)?.0)).cloned();
        }
        _ => {}
    };
    block.ops.iter_mut().for_each(|op| op.visit_mut(&mut label));
}
