//! The protobuf messages, and the packing of extras into the IR's opaque fields.

use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use prost::Message;
use serde_json::Value;

use crate::collections::HashMap;
use crate::ir::Opaque;

include!(concat!(env!("OUT_DIR"), "/paddle.rs"));

/// Whether the bytes start as every ProgramDesc does: with a block whose index is 0 and whose parent is -1.
pub(in crate::formats) fn is_program(bytes: &[u8]) -> bool {
    let [0x0A, after_tag @ ..] = bytes else { return false };
    let mut rest = after_tag;
    prost::decode_length_delimiter(&mut rest).is_ok() && rest.starts_with(&[0x08, 0, 0x10, 0xFF])
}

pub(super) fn damaged(what: impl std::fmt::Display) -> String {
    format!("this Paddle program is truncated or damaged: {what}; export it again")
}

/// Decodes a message, and refuses one that holds more than we would write back.
pub(super) fn decode<M: Message + Default>(bytes: &Bytes, what: &str) -> Result<M, String> {
    decode_into(M::default(), bytes, what)
}

/// As [`decode`], into an empty message whose lists already have room.
pub(super) fn decode_into<M: Message>(mut message: M, bytes: &Bytes, what: &str) -> Result<M, String> {
    message.merge(bytes.clone()).map_err(|_| damaged(format_args!("{what} cannot be decoded")))?;
    if message.encoded_len() < bytes.len() {
        return Err(damaged(format_args!("{what} has fields that Paddle does not write")));
    }
    Ok(message)
}

/// How often each of the first fields occurs, counted without allocating. Damage is left for [`decode`] to find.
pub(super) fn count_fields(mut bytes: &[u8]) -> [usize; 8] {
    let mut counts = [0; 8];
    while let Some(key) = varint(&mut bytes) {
        let length = match key & 7 {
            0 => varint(&mut bytes).map(|_| 0),
            1 => Some(8),
            2 => varint(&mut bytes),
            5 => Some(4),
            _ => None,
        };
        let Some(rest) = length.and_then(|length| bytes.get(length..)) else { break };
        bytes = rest;
        if let Some(count) = counts.get_mut(key >> 3) {
            *count += 1;
        }
    }
    counts
}

fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let length = 1 + bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..length)?;
    Some(digits.iter().rev().fold(0, |value, byte| value << 7 | usize::from(byte & 0x7F)))
}

pub(super) fn encode(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

pub(super) fn pack(extras: &impl Message) -> Arc<Value> {
    Arc::new(Value::String(STANDARD_NO_PAD.encode(extras.encode_to_vec())))
}

pub(super) fn unpack<M: Message + Default>(extras: &Opaque) -> Result<Option<M>, String> {
    let decode = |value: &Value| M::decode(Bytes::from(STANDARD_NO_PAD.decode(value.as_str()?).ok()?)).ok();
    let damaged =
        || "an entry of the program's `paddle` table is damaged; convert the original again".to_owned();
    extras.as_deref().map(|value| decode(value).ok_or_else(damaged)).transpose()
}

/// Packs extras, and shares the equal ones.
#[derive(Default)]
pub(super) struct Packer(HashMap<Vec<u8>, Arc<Value>>);

impl Packer {
    pub fn pack(&mut self, extras: &impl Message) -> Opaque {
        Some(Arc::clone(self.0.entry(extras.encode_to_vec()).or_insert_with(|| pack(extras))))
    }
}

/// Unpacks extras, and those that are shared only once.
pub(super) fn unpack_all<'a, M: Message + Default>(
    all: impl Iterator<Item = &'a Opaque>,
) -> Result<Vec<Option<Rc<M>>>, String> {
    let mut known: HashMap<Option<*const Value>, Option<Rc<M>>> = HashMap::default();
    let unpacked = |extras: &Opaque| match known.entry(extras.as_ref().map(Arc::as_ptr)) {
        Entry::Occupied(entry) => Ok(entry.get().clone()),
        Entry::Vacant(entry) => Ok(entry.insert(unpack(extras)?.map(Rc::new)).clone()),
    };
    all.map(unpacked).collect()
}

impl Placed {
    pub(super) fn new(position: usize, message: Bytes) -> Self {
        Self { position: position as u64, message }
    }
}

/// Puts messages back at the positions they were taken from.
pub(super) fn reinsert(list: Vec<Bytes>, mut taken: Vec<Placed>) -> Vec<Bytes> {
    taken.sort_by_key(|placed| placed.position);
    let mut merged = Vec::with_capacity(list.len() + taken.len());
    let mut rest = list.into_iter();
    for placed in taken {
        merged.extend(rest.by_ref().take((placed.position as usize).saturating_sub(merged.len())));
        merged.push(placed.message);
    }
    merged.extend(rest);
    merged
}
