//! Writes files so that a reader, a crash or a full disk finds either the old contents or the new.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::input::folder_of;
use crate::error::{Error, Result};

/// As many links as Linux follows.
const MOST_LINKS: usize = 40;

const TEMPORARY_PREFIX: &str = ".halfpass-";
const TEMPORARY_SUFFIX: &str = ".tmp";

/// Replaces the file at `path` by `contents`.
#[cfg(feature = "run")]
pub(crate) fn write_atomic(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_atomic_with(path, |out| out.write_all(contents.as_ref()))
}

/// Replaces the file at `path` by what `write` produces.
pub(crate) fn write_atomic_with(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let mut outputs = Outputs::default();
    outputs.stage(path, write)?;
    outputs.commit()
}

/// Fails now if writing to `path` would fail later for want of a folder or a permission. Writes nothing.
#[cfg(feature = "run")]
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let probe = || match Target::of(path)? {
        Target::Stream => Ok(()),
        Target::File(file) => temporary_beside(&file).map(drop),
    };
    probe().map_err(|error| unwritable(path, error))
}

/// Whether `path` is a device, a pipe or an open descriptor, which has no folder for companion files.
pub(super) fn is_stream(path: &Path) -> bool {
    matches!(Target::of(path), Ok(Target::Stream))
}

/// Files that belong together. None is replaced before all are written; dropping this discards them.
#[derive(Default)]
pub(crate) struct Outputs {
    staged: Vec<Staged>,
    obsolete: Vec<PathBuf>,
}

struct Staged {
    temporary: NamedTempFile,
    /// As the user gave it.
    path: PathBuf,
    target: PathBuf,
}

impl Outputs {
    /// Writes and syncs a temporary file beside `path`. A stream cannot wait, and is written at once.
    pub fn stage(&mut self, path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let failed = |error: io::Error| unwritable(path, error);
        let Target::File(target) = Target::of(path).map_err(failed)? else {
            return fill(&OpenOptions::new().append(true).open(path).map_err(failed)?, write).map_err(failed);
        };
        if self.staged.iter().any(|staged| staged.target == target) {
            return Err(Error::file(path, "two outputs would go to this one file; give each its own path"));
        }
        let temporary = temporary_beside(&target).map_err(failed)?;
        fill(temporary.as_file(), write).and_then(|()| temporary.as_file().sync_all()).map_err(failed)?;
        self.staged.push(Staged { temporary, path: path.to_owned(), target });
        Ok(())
    }

    /// Has the file at `path`, if there is one, deleted once the others are in place.
    pub fn remove(&mut self, path: &Path) {
        self.obsolete.extend(path.is_file().then(|| path.to_owned()));
    }

    /// Moves the files into place, in the order they were staged.
    pub fn commit(self) -> Result<()> {
        for Staged { temporary, path, target } in self.staged {
            temporary.persist(&target).map_err(|failure| unwritable(&path, failure.error))?;
            // Some file systems cannot sync a folder; the file is complete and in place all the same.
            File::open(folder_of(&target)).and_then(|folder| folder.sync_all()).ok();
        }
        self.obsolete.iter().try_for_each(|path| {
            fs::remove_file(path).map_err(|error| {
                Error::file(path, format!("it is out of date, and cannot be deleted: {error}"))
                    .with_source(error)
            })
        })
    }
}

enum Target {
    /// A regular file, present or not, with all links resolved.
    File(PathBuf),
    Stream,
}

impl Target {
    fn of(path: &Path) -> io::Result<Self> {
        let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            Ok(metadata) if !metadata.is_file() => return Ok(Self::Stream),
            _ if names_folder => return Err(io::ErrorKind::IsADirectory.into()),
            _ => {}
        }
        let mut path = path.to_owned();
        for _ in 0..MOST_LINKS {
            let folder = folder_of(&path).canonicalize()?;
            // `/dev/stdout` leads here even when the shell has redirected it to a regular file.
            if folder.ends_with("fd") && (folder.starts_with("/proc") || folder.starts_with("/dev")) {
                return Ok(Self::Stream);
            }
            match fs::read_link(&path) {
                Ok(link) => path = folder.join(link),
                Err(_) => {
                    let name = path.file_name().ok_or(io::ErrorKind::InvalidFilename)?;
                    return Ok(Self::File(folder.join(name)));
                }
            }
        }
        Err(io::Error::other("its symbolic links form a loop"))
    }
}

/// Has the permissions of `target` if that exists, else those of any new file.
fn temporary_beside(target: &Path) -> io::Result<NamedTempFile> {
    let permissions = match fs::metadata(target) {
        Ok(metadata) => Some(metadata.permissions()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    if permissions.as_ref().is_some_and(fs::Permissions::readonly) {
        return Err(io::Error::other("the file is read-only"));
    }
    let create = |path: &Path| {
        let file = OpenOptions::new().write(true).create_new(true).open(path)?;
        // The lock ends with the process. Where there are no locks, `clear_stale` gets none either.
        file.lock().ok();
        // Another process may have cleared it before it was locked; this error makes `tempfile` try again.
        if path.exists() { Ok(file) } else { Err(io::ErrorKind::AlreadyExists.into()) }
    };
    let folder = folder_of(target);
    clear_stale(folder);
    let temporary =
        tempfile::Builder::new().prefix(TEMPORARY_PREFIX).suffix(TEMPORARY_SUFFIX).make_in(folder, create)?;
    if let Some(permissions) = permissions {
        temporary.as_file().set_permissions(permissions)?;
    }
    Ok(temporary)
}

/// Deletes the temporary files that killed processes have left. One that is locked has a live writer.
fn clear_stale(folder: &Path) {
    let is_ours = |name: &str| name.starts_with(TEMPORARY_PREFIX) && name.ends_with(TEMPORARY_SUFFIX);
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_ours)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = OpenOptions::new().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            // Litter that cannot be cleared is no reason to fail the write.
            fs::remove_file(entry.path()).ok();
        }
    }
}

fn fill(file: &File, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, file);
    write(&mut out)?;
    out.flush()
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    let reason = match error.kind() {
        io::ErrorKind::NotFound => "its folder does not exist; create it first".to_owned(),
        io::ErrorKind::IsADirectory => "it is a folder; name a file inside it".to_owned(),
        _ => error.to_string(),
    };
    Error::file(path, format!("cannot write it: {reason}")).with_source(error)
}
