//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::io::Read;

use bytes::Bytes;
use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, ZipArchive, ZipFileHeaderRecord, ZipSliceArchive};

use super::elements::buffer;
use super::{Tensors, limits, npy};
use crate::ir::Tensor;

pub(super) fn is_zip(bytes: &[u8]) -> bool {
    matches!(bytes, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..])
}

fn damaged(error: impl std::fmt::Display) -> String {
    format!("this .npz archive is truncated or damaged ({error})")
}

/// The arrays whose names are `wanted`. Those stored without compression share `bytes`.
pub(super) fn parse(bytes: &Bytes, wanted: &mut dyn FnMut(&str) -> bool) -> Result<Tensors, String> {
    let archive = ZipArchive::from_slice(&bytes[..]).map_err(damaged)?;
    let mut chosen = Vec::new();
    let mut unpacked = 0u64;
    let mut arrays = 0;
    for (index, record) in archive.entries().enumerate() {
        limits::ARRAYS.check(index + 1)?;
        let record = record.map_err(damaged)?;
        let path = String::from_utf8_lossy(record.file_path().as_bytes());
        if let Some(message) = other_archive(&path) {
            return Err(message.to_owned());
        }
        let Some(name) = path.strip_suffix(".npy") else { continue };
        arrays += 1;
        if wanted(name) {
            if record.compression_method() != CompressionMethod::STORE {
                unpacked = unpacked.saturating_add(record.uncompressed_size_hint());
            }
            chosen.push((name.to_owned(), record));
        }
    }
    if arrays == 0 {
        return Err(
            "this zip archive holds no .npy arrays; unpack it, or write it with numpy.savez".to_owned()
        );
    }
    limits::check_unpacked(bytes.len() as u64, unpacked)?;
    let mut tensors = Tensors::new();
    let mut packed = 0;
    for (name, record) in chosen {
        // Entries that overlap would let a small archive yield any amount.
        packed = record.compressed_size_hint().saturating_add(packed);
        if packed > bytes.len() as u64 {
            return Err(damaged("its arrays take more bytes than it has"));
        }
        let tensor = array(bytes, &archive, &record).map_err(|why| format!("array `{name}`: {why}"))?;
        if tensors.insert(name.clone(), tensor).is_some() {
            return Err(format!("it has two arrays named `{name}`; keep one"));
        }
    }
    Ok(tensors)
}

fn other_archive(entry: &str) -> Option<&'static str> {
    if entry.ends_with("/data.pkl") {
        Some("this is a PyTorch pickle, which only Python can read; save it with safetensors.torch.save_file")
    } else if entry.starts_with("xl/") {
        Some("this is an Excel workbook; save the sheet as CSV")
    } else {
        None
    }
}

fn array(
    bytes: &Bytes,
    archive: &ZipSliceArchive<&[u8]>,
    record: &ZipFileHeaderRecord,
) -> Result<Tensor, String> {
    let entry = archive.get_entry(record.wayfinder()).map_err(damaged)?;
    let size = record.uncompressed_size_hint();
    let contents = match record.compression_method() {
        CompressionMethod::STORE => bytes.slice_ref(entry.data()),
        CompressionMethod::DEFLATE => {
            let mut contents = buffer(size as usize)?;
            DeflateDecoder::new(entry.data()).take(size).read_to_end(&mut contents).map_err(damaged)?;
            contents.into()
        }
        other => {
            return Err(format!("its compression ({other}) is not supported; use numpy.savez_compressed"));
        }
    };
    let mut checksum = flate2::Crc::new();
    checksum.update(&contents);
    if contents.len() as u64 != size || checksum.sum() != record.crc32() {
        return Err(damaged("its checksum differs"));
    }
    npy::parse(&contents)
}
