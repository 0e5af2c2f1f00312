//! NumPy's `.npy`: a header that is a Python dict, then one array's bytes.

use std::ops::Range;

use super::array::Array;
use super::elements::{Stored, buffer};
use super::input::Region;
use super::limits::{self, excerpt};
use crate::ir::DType;

const MAGIC: &[u8] = b"\x93NUMPY";
const DAMAGED: &str = "its .npy header is truncated or damaged";

pub(super) fn is_npy(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

/// The array, left where it is unless its byte order or axis order has to change.
pub(super) fn parse(file: &Region) -> Result<Array, String> {
    let text = header_range(&file.head()?)?;
    if text.end > file.len() {
        return Err(DAMAGED.to_owned());
    }
    let data = file.slice(text.end..file.len());
    let Header { stored, is_big_endian, is_fortran, shape } =
        Header::parse(&String::from_utf8_lossy(&file.slice(text).read()?))?;
    let array = Array::new(stored, &shape, data.clone())?;
    let size = stored.size();
    let transposed = is_fortran && shape.iter().filter(|&&axis| axis > 1).count() > 1;
    let swapped = is_big_endian && size > 1;
    if !transposed && !swapped {
        return Ok(array);
    }
    limits::COPIED_BYTES.check(data.len())?;
    let data = data.read()?;
    let mut copy = if transposed { row_major(&data, &shape, size)? } else { data.into() };
    if swapped {
        copy.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    Array::new(stored, &shape, Region::Memory(copy.into()))
}

/// Where the header's text is. The data follows it.
fn header_range(head: &[u8]) -> Result<Range<usize>, String> {
    let (length, rest) = match *head.strip_prefix(MAGIC).ok_or("this is not a .npy file")? {
        [1, _, low, high, ref rest @ ..] => (usize::from(u16::from_le_bytes([low, high])), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        _ => return Err(DAMAGED.to_owned()),
    };
    let start = head.len() - rest.len();
    Ok(start..start.saturating_add(length))
}

struct Header {
    stored: Stored,
    is_big_endian: bool,
    is_fortran: bool,
    shape: Vec<usize>,
}

impl Header {
    /// From text such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.replace('"', "'");
        let value = |key: &str| {
            let (_, rest) = text.rsplit_once(&format!("'{key}'")).ok_or(DAMAGED)?;
            rest.trim_start().strip_prefix(':').map(str::trim_start).ok_or(DAMAGED)
        };
        let enclosed = |key: &str, open: char, close: char| {
            value(key)?.strip_prefix(open).and_then(|rest| Some(rest.split_once(close)?.0)).ok_or(DAMAGED)
        };
        if value("descr")?.starts_with('[') {
            return Err("it is a structured array; save each field as an array of its own".to_owned());
        }
        let descr = enclosed("descr", '\'', '\'')?;
        let order = value("fortran_order")?;
        if !order.starts_with("True") && !order.starts_with("False") {
            return Err(DAMAGED.to_owned());
        }
        let axes = enclosed("shape", '(', ')')?.split(',').map(str::trim).filter(|axis| !axis.is_empty());
        limits::RANK.check(axes.clone().count())?;
        // Python 2 wrote `3L`.
        let shape = axes.map(|axis| axis.trim_end_matches('L').parse()).collect::<Result<_, _>>();
        Ok(Self {
            stored: stored(descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr))?,
            is_big_endian: descr.starts_with('>'),
            is_fortran: order.starts_with("True"),
            shape: shape.map_err(|_| DAMAGED)?,
        })
    }
}

fn stored(code: &str) -> Result<Stored, String> {
    Ok(match code {
        "b1" | "?" => Stored::Native(DType::Bool),
        "f2" => Stored::Native(DType::Fp16),
        "f4" => Stored::Native(DType::Fp32),
        "f8" => Stored::Native(DType::Fp64),
        "i1" => Stored::Int8,
        "i2" => Stored::Int16,
        "i4" => Stored::Native(DType::Int32),
        "i8" => Stored::Native(DType::Int64),
        "u1" => Stored::Native(DType::Uint8),
        "u2" => Stored::Uint16,
        "u4" => Stored::Uint32,
        "u8" => Stored::Uint64,
        _ => {
            let (what, fix) = match code.chars().next() {
                Some('O') => ("pickled Python objects", "save a numeric array with rows of equal length"),
                Some('U' | 'S') => ("strings", "number the classes or tokens, and save those numbers"),
                Some('c') => ("complex numbers", "save the real and imaginary parts as float32"),
                _ => ("values that no supported dtype holds exactly", "convert it with .astype('float32')"),
            };
            return Err(format!("it holds {what} (dtype `{}`); {fix}", excerpt(code)));
        }
    })
}

/// The elements of a column-major array in row-major order.
fn row_major(data: &[u8], shape: &[usize], size: usize) -> Result<Vec<u8>, String> {
    let mut out = buffer(data.len())?;
    let strides = shape.iter().scan(size, |stride, &axis| Some(std::mem::replace(stride, *stride * axis)));
    let strides: Vec<usize> = strides.collect();
    let mut index = vec![0; shape.len()];
    let mut offset = 0;
    for _ in 0..data.len() / size {
        out.extend_from_slice(&data[offset..offset + size]);
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            offset += strides[axis];
            if index[axis] < shape[axis] {
                break;
            }
            offset -= strides[axis] * shape[axis];
            index[axis] = 0;
        }
    }
    Ok(out)
}
