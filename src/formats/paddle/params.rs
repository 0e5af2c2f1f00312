//! `.pdiparams`: one record for each persistable tensor of a program, sorted by name, without the names.

use std::io::{self, Write};
use std::path::Path;
#[cfg(feature = "run")]
use std::path::PathBuf;

use bytes::{Buf, Bytes};
use prost::Message;

use super::var;
use super::wire::TensorDesc;
use crate::error::{Error, Result};
use crate::formats::elements::Stored;
#[cfg(feature = "run")]
use crate::formats::{Format, Metadata, Outputs, Source, pir, safetensors};
use crate::formats::{Tensors, foreign, limits, read_bytes};
use crate::ir::{Block, DType, Program, Tensor, Var};

const TRUNCATED: &str = "the file ends here; it is truncated, or belongs to another program";
const DAMAGED: &str = "its record is damaged";

/// Where the tensors go that a `.pdiparams` cannot hold.
#[cfg(feature = "run")]
pub(crate) fn beside_pdiparams(path: &Path) -> PathBuf {
    path.with_extension("pdiparams.safetensors")
}

/// Writes `tensors` as Paddle's `.pdiparams`. They must be all the persistables of the program that will load them.
///
/// The `rest` goes beside them with its names, to the file that is returned.
#[cfg(feature = "run")]
pub(crate) fn write_pdiparams(path: &Path, tensors: &Tensors, rest: &Tensors) -> Result<Option<PathBuf>> {
    let (mut outputs, rest_path) = (Outputs::default(), beside_pdiparams(path));
    outputs.stage(path, |out| write(out, tensors))?;
    if rest.is_empty() {
        // One that is there belongs to the weights that are being replaced.
        outputs.remove(&rest_path);
    } else {
        outputs.stage(&rest_path, |out| safetensors::write(out, rest, &Metadata::new()))?;
    }
    outputs.commit().map(|()| (!rest.is_empty()).then_some(rest_path))
}

/// What the program beside a `.pdiparams` expects in it, in order, if there is one.
#[cfg(feature = "run")]
pub(crate) fn pdiparams_variables(path: &Path) -> Result<Option<Vec<Var>>> {
    let Some(program) = super::program_beside(path) else { return Ok(None) };
    let source = Source::open(&program)?;
    let block = match source.format {
        Format::Pir => pir::declarations(&source)?,
        _ => super::read_file(&source)?.block,
    };
    Ok(Some(recorded(&block).into_iter().cloned().collect()))
}

pub(super) fn write(out: &mut dyn Write, tensors: &Tensors) -> io::Result<()> {
    for tensor in tensors.values() {
        let desc =
            TensorDesc { dtype: Some(tensor.dtype().code() as i32), dims: tensor.ty().shape }.encode_to_vec();
        // The record's version, its number of LoD levels and the tensor's version are all zero.
        out.write_all(&[0; 4 + 8 + 4])?;
        out.write_all(&(desc.len() as u32).to_le_bytes())?;
        out.write_all(&desc)?;
        out.write_all(tensor.bytes())?;
    }
    Ok(())
}

/// The program's weights in their variables' dtypes, if it has one for every record.
pub(super) fn complete(program: &Program) -> Option<Tensors> {
    let weight = |var: &Var| Some((var.name.clone(), program.weights.get(&var.name)?.cast(var.dtype()?)));
    let weights: Tensors = recorded(&program.main).into_iter().map(weight).collect::<Option<_>>()?;
    (weights.len() == program.weights.len()).then_some(weights)
}

/// The variables that have records, in their order.
fn recorded(main: &Block) -> Vec<&Var> {
    let is_dense = |var: &Var| {
        var.ty.is_some() || var::join(var).is_ok_and(|desc| desc.ty.is_some_and(|ty| ty.kind() == var::DENSE))
    };
    let mut vars: Vec<&Var> = main.vars().filter(|var| var.is_persistable() && is_dense(var)).collect();
    vars.sort_by_key(|var| &var.name);
    vars
}

pub(super) fn read(path: &Path, main: &Block) -> Result<Tensors> {
    parse(read_bytes(path, limits::TENSOR_FILE_BYTES)?, main).map_err(|message| Error::file(path, message))
}

pub(super) fn parse(mut bytes: Bytes, main: &Block) -> Result<Tensors, String> {
    if let Some(message) = foreign::explain(&bytes).filter(|_| !bytes.is_empty()) {
        return Err(message);
    }
    let mut weights = Tensors::new();
    for var in recorded(main) {
        let tensor = record(&mut bytes).and_then(|tensor| match &var.ty {
            Some(ty) if ty.shape_agrees(&tensor.ty()) && ty.dtype.is_float() == tensor.dtype().is_float() => {
                Ok(tensor)
            }
            Some(ty) => Err(format!("it is {}, not {ty}; the file belongs to another program", tensor.ty())),
            None => Err("its variable has a dtype that halfpass does not support".to_owned()),
        });
        weights.insert(var.name.clone(), tensor.map_err(|why| format!("the weight `{}`: {why}", var.name))?);
    }
    if !bytes.is_empty() {
        let count = weights.len();
        return Err(format!(
            "it holds more than the program's {count} weights, so it belongs to another program"
        ));
    }
    Ok(weights)
}

fn record(bytes: &mut Bytes) -> Result<Tensor, String> {
    let version = take(bytes, 4)?.get_u32_le();
    // Sequence offsets mean nothing in a weight.
    for _ in 0..take(bytes, 8)?.get_u64_le() {
        let length = take(bytes, 8)?.get_u64_le();
        take(bytes, length)?;
    }
    if version != 0 || take(bytes, 4)?.get_u32_le() != 0 {
        return Err(DAMAGED.to_owned());
    }
    let length = take(bytes, 4)?.get_u32_le();
    let desc = TensorDesc::decode(take(bytes, length.into())?).map_err(|_| DAMAGED)?;
    let code = desc.dtype.ok_or(DAMAGED)?;
    let dtype = DType::from_code(code.into()).ok_or_else(|| {
        format!("Paddle's dtype {code} is not supported; export the model without quantisation")
    })?;
    let shape: Vec<usize> =
        desc.dims.iter().map(|&size| size.try_into()).collect::<Result<_, _>>().map_err(|_| DAMAGED)?;
    let stored = Stored::Native(dtype);
    stored.tensor(&shape, take(bytes, stored.bytes_in(&shape)? as u64)?)
}

fn take(bytes: &mut Bytes, length: u64) -> Result<Bytes, &'static str> {
    if length > bytes.len() as u64 { Err(TRUNCATED) } else { Ok(bytes.split_to(length as usize)) }
}
