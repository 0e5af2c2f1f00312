//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::io::{self, BufReader, Read};

use flate2::CrcReader;
use flate2::read::DeflateDecoder;
use rawzip::{
    CompressionMethod, MAX_CENTRAL_DIRECTORY_RECORD_SIZE, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator,
};

use super::array::{Array, Arrays};
use super::elements::buffer;
use super::input::Region;
use super::{limits, npy};

pub(super) fn is_zip(bytes: &[u8]) -> bool {
    matches!(bytes, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..])
}

fn damaged(error: impl std::fmt::Display) -> String {
    format!("this .npz archive is truncated or damaged ({error})")
}

/// What the archive's directory says of an array.
struct Entry {
    place: ZipArchiveEntryWayfinder,
    compression: CompressionMethod,
    checksum: u32,
}

/// The arrays whose names are `wanted`. Those stored without compression stay in `file`.
pub(super) fn parse(file: &Region, wanted: &mut dyn FnMut(&str) -> bool) -> Result<Arrays, String> {
    let arrays = unpack(file, wanted);
    file.check_unchanged().and(arrays)
}

fn unpack(file: &Region, wanted: &mut dyn FnMut(&str) -> bool) -> Result<Arrays, String> {
    let (size, mut scratch) = (file.len() as u64, vec![0; MAX_CENTRAL_DIRECTORY_RECORD_SIZE]);
    let archive =
        ZipLocator::new().locate_in_reader(file, &mut scratch, size).map_err(|(_, error)| damaged(error))?;
    let mut records = archive.entries(&mut scratch);
    let mut chosen = Vec::new();
    let (mut packed, mut unpacked) = (0u64, 0u64);
    let (mut count, mut has_arrays) = (0, false);
    while let Some(record) = records.next_entry().map_err(damaged)? {
        count += 1;
        limits::ARRAYS.check(count)?;
        let path = String::from_utf8_lossy(record.file_path().as_bytes());
        if let Some(message) = other_archive(&path) {
            return Err(message.to_owned());
        }
        let Some(name) = path.strip_suffix(".npy") else { continue };
        has_arrays = true;
        if wanted(name) {
            let compression = record.compression_method();
            packed = packed.saturating_add(record.compressed_size_hint());
            if compression != CompressionMethod::STORE {
                unpacked = unpacked.saturating_add(record.uncompressed_size_hint());
            }
            let entry = Entry { place: record.wayfinder(), compression, checksum: record.crc32() };
            chosen.push((name.to_owned(), entry));
        }
    }
    if !has_arrays {
        return Err(
            "this zip archive holds no .npy arrays; unpack it, or write it with numpy.savez".to_owned()
        );
    }
    limits::check_unpacked(size, unpacked)?;
    // Entries that overlap would let a small archive yield any amount.
    if packed > size {
        return Err(damaged("its arrays take more bytes than it has"));
    }
    let mut arrays = Arrays::new();
    for (name, entry) in chosen {
        let array = array(&archive, &entry).map_err(|why| format!("array `{name}`: {why}"))?;
        if arrays.insert(name.clone(), array).is_some() {
            return Err(format!("it has two arrays named `{name}`; keep one"));
        }
    }
    Ok(arrays)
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

fn array(archive: &ZipArchive<&Region>, entry: &Entry) -> Result<Array, String> {
    let packed = archive.get_entry(entry.place).map_err(damaged)?;
    let size = entry.place.uncompressed_size_hint();
    let (contents, checksum) = match entry.compression {
        CompressionMethod::STORE => {
            let mut reader = BufReader::with_capacity(1 << 16, CrcReader::new(packed.reader()));
            io::copy(&mut reader, &mut io::sink()).map_err(damaged)?;
            let (start, end) = packed.compressed_data_range();
            (archive.get_ref().slice(start as usize..end as usize), reader.get_ref().crc().sum())
        }
        CompressionMethod::DEFLATE => {
            let mut contents = buffer(size as usize)?;
            DeflateDecoder::new(packed.reader()).take(size).read_to_end(&mut contents).map_err(damaged)?;
            let checksum = crc32fast::hash(&contents);
            (Region::Memory(contents.into()), checksum)
        }
        other => {
            return Err(format!("its compression ({other}) is not supported; use numpy.savez_compressed"));
        }
    };
    if contents.len() as u64 != size || checksum != entry.checksum {
        return Err(damaged("its checksum differs"));
    }
    npy::parse(&contents)
}
