//! Reads files within a size limit, and decodes text.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;

use super::limits::{self, Limit};
use crate::error::{Error, Result, suggest};

/// Smaller files are copied, which is as fast and is safe against later changes to them.
const MAPPED_FROM_BYTES: u64 = 1 << 20;

/// A program, policy or other text file: UTF-8 or UTF-16, with or without a byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(path, limits::PROGRAM_BYTES)?;
    decode_text(&bytes).map(Cow::into_owned).map_err(|message| Error::file(path, message))
}

/// The contents of a file or pipe. A large file is mapped into memory.
pub(crate) fn read_bytes(path: &Path, limit: Limit) -> Result<Bytes> {
    let failed = |error: io::Error| Error::file(path, unreadable(path, &error));
    let refused = |message: String| Error::file(path, message);
    let file = File::open(path).map_err(failed)?;
    let metadata = file.metadata().map_err(failed)?;
    if metadata.is_dir() {
        return Err(Error::file(path, "this is a folder; name a file inside it"));
    }
    limit.check_u64(metadata.len()).map_err(refused)?;
    if metadata.is_file() && metadata.len() >= MAPPED_FROM_BYTES {
        #[expect(unsafe_code, reason = "maps a file")]
        // SAFETY: the mapping is read-only, and halfpass replaces files by renaming, which leaves a mapping
        // intact. That no other process rewrites an input in place is a documented condition of use.
        if let Ok(map) = unsafe { memmap2::Mmap::map(&file) } {
            return Ok(Bytes::from_owner(map));
        }
    }
    let limit = if limit.most < limits::COPIED_BYTES.most { limit } else { limits::COPIED_BYTES };
    let mut bytes = Vec::new();
    limits::reserve(&mut bytes, metadata.len() as usize).map_err(refused)?;
    file.take(limit.most + 1).read_to_end(&mut bytes).map_err(failed)?;
    limit.check(bytes.len()).map_err(refused)?;
    Ok(bytes.into())
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    if error.kind() != io::ErrorKind::NotFound {
        return format!("cannot read it: {error}");
    }
    let entries = folder_of(path).read_dir().into_iter().flatten().flatten().take(10_000);
    let names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let wanted = path.file_name().unwrap_or_default().to_string_lossy();
    format!("there is no such file{}", suggest(&wanted, names.iter().map(String::as_str)))
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The extension in lower case; empty if there is none.
pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Decodes UTF-8 or UTF-16 and drops the byte order mark.
pub(super) fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => Err("it is UTF-32; save it as UTF-8".to_owned()),
        [0xFF, 0xFE, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [1..=127, 0, 1..=127, 0, ..] => decode_utf16(bytes, u16::from_le_bytes),
        [0, 1..=127, 0, 1..=127, ..] => decode_utf16(bytes, u16::from_be_bytes),
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => Ok(Cow::Borrowed(text.trim_start_matches('\u{FEFF}'))),
            Err(error) => {
                let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
                Err(format!("line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8"))
            }
        },
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, str>, String> {
    let (pairs, odd) = bytes.as_chunks();
    let text: Option<String> = char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect();
    let text = text.filter(|_| odd.is_empty());
    text.map(Cow::Owned).ok_or_else(|| "it is damaged UTF-16 text; save it again, as UTF-8".to_owned())
}
