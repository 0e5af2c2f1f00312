//! Reads files within a size limit, notices when one changes meanwhile, and decodes text.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rawzip::ReaderAt;

use super::limits::{self, Limit};
use crate::error::{Error, Result, suggest};

/// Up to this size, reading everything at once is faster than going back to the file for each piece.
const SMALL_BYTES: usize = 1 << 20;

const CHANGED: &str = "it changed while it was being read; leave it as it is until halfpass is done, \
    or replace it by renaming a new file over it";

/// A program, policy or other text file.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(path, limits::PROGRAM_BYTES)?;
    exact_text(&bytes).map(Cow::into_owned).map_err(|message| Error::file(path, message))
}

/// The contents of a file or pipe.
pub(crate) fn read_bytes(path: &Path, limit: Limit) -> Result<Bytes> {
    Region::open(path, limit)?.read().map_err(|message| Error::file(path, message))
}

/// A run of bytes, which may still be in its file. Reading fails once that file has changed.
#[derive(Debug, Clone)]
pub(crate) enum Region {
    Memory(Bytes),
    File(Arc<OpenFile>, Range<usize>),
}

impl Region {
    /// All of a file. A pipe or a small file is read now.
    pub(super) fn open(path: &Path, limit: Limit) -> Result<Self> {
        let failed = |error: io::Error| Error::file(path, unreadable(path, &error)).with_source(error);
        let refused = |message: String| Error::file(path, message);
        let file = File::open(path).map_err(failed)?;
        let opened = file.metadata().map_err(failed)?;
        if opened.is_dir() {
            return Err(Error::file(path, "this is a folder; name a file inside it"));
        }
        limit.check_u64(opened.len()).map_err(refused)?;
        let len = usize::try_from(opened.len()).map_err(|_| refused(limit.exceeded()))?;
        let open = OpenFile { file, opened };
        if open.opened.is_file() && len > SMALL_BYTES {
            return Ok(Self::File(Arc::new(open), 0..len));
        }
        let limit = if limit.most < limits::COPIED_BYTES.most { limit } else { limits::COPIED_BYTES };
        let mut bytes = Vec::with_capacity(len.min(SMALL_BYTES));
        (&open.file).take(limit.most + 1).read_to_end(&mut bytes).map_err(failed)?;
        limit.check(bytes.len()).and_then(|()| open.check_unchanged()).map_err(refused)?;
        Ok(Self::Memory(bytes.into()))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(_, range) => range.len(),
        }
    }

    /// As much of `range` as lies within the region.
    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len());
        let start = range.start.min(end);
        match self {
            Self::Memory(bytes) => Self::Memory(bytes.slice(start..end)),
            Self::File(file, own) => Self::File(file.clone(), own.start + start..own.start + end),
        }
    }

    /// Enough of the first bytes to tell a format by.
    pub(super) fn head(&self) -> Result<Bytes, String> {
        self.slice(0..64).read()
    }

    pub(super) fn read(&self) -> Result<Bytes, String> {
        match self {
            Self::Memory(bytes) => Ok(bytes.clone()),
            Self::File(..) => self.gather(self.len(), std::iter::once(0..self.len())),
        }
    }

    /// The bytes of `runs`, one after another. They are `total` bytes in all.
    pub(super) fn gather(
        &self,
        total: usize,
        mut runs: impl Iterator<Item = Range<usize>>,
    ) -> Result<Bytes, String> {
        let mut bytes = Vec::new();
        limits::reserve(&mut bytes, total)?;
        let outcome = runs.try_for_each(|run| {
            let start = bytes.len();
            bytes.resize(start + run.len(), 0);
            self.read_exact_at(&mut bytes[start..], run.start as u64)
        });
        // A file that was cut short also fails to read, and the change is the cause to give.
        self.check_unchanged()?;
        outcome.map(|()| bytes.into()).map_err(|error| format!("cannot read it: {error}"))
    }

    /// What was read through [`ReaderAt`] counts only if this passes afterwards.
    pub(super) fn check_unchanged(&self) -> Result<(), String> {
        match self {
            Self::Memory(_) => Ok(()),
            Self::File(file, _) => file.check_unchanged(),
        }
    }
}

impl ReaderAt for Region {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let (open, range) = match self {
            Self::Memory(bytes) => return bytes[..].read_at(buffer, offset),
            Self::File(open, range) => (open, range),
        };
        let offset = offset.min(range.len() as u64) as usize;
        let count = buffer.len().min(range.len() - offset);
        #[cfg(unix)]
        let read_at = std::os::unix::fs::FileExt::read_at;
        #[cfg(windows)]
        let read_at = std::os::windows::fs::FileExt::seek_read;
        read_at(&open.file, &mut buffer[..count], (range.start + offset) as u64)
    }
}

#[derive(Debug)]
pub(crate) struct OpenFile {
    file: File,
    opened: Metadata,
}

impl OpenFile {
    /// Asks the handle and not the path, so that deleting the file or renaming another over it does no harm.
    fn check_unchanged(&self) -> Result<(), String> {
        let stamp = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        let now = self.file.metadata().map_err(|error| format!("cannot read it: {error}"))?;
        if now.is_file() && stamp(&now) != stamp(&self.opened) { Err(CHANGED.to_owned()) } else { Ok(()) }
    }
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

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The extension in lower case; empty if there is none.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The text, and whether U+FFFD stands in it for bytes that are no UTF-8. A byte order mark selects UTF-16.
pub(super) fn lossy_text(bytes: &[u8]) -> Result<(Cow<'_, str>, bool), String> {
    let (text, _, is_lossy) = encoding_rs::UTF_8.decode(bytes);
    if text.bytes().take(4096).any(|byte| byte == 0) {
        return Err(
            "it is binary, UTF-32, or UTF-16 without a byte order mark; save text as UTF-8".to_owned()
        );
    }
    Ok((text, is_lossy))
}

/// Text in which every character matters, as in the names of variables.
pub(super) fn exact_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, is_lossy) = lossy_text(bytes)?;
    if !is_lossy {
        return Ok(text);
    }
    let line = 1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
    Err(format!("line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8"))
}
