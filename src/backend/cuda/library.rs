//! Finds the driver, and a copy of each other library that suits it.
//!
//! cudarc takes the first library of a name that the system offers, whatever its version, and panics if there is
//! none. Machines often have several, in folders that the system does not search, so they are opened here.

use std::ffi::{c_int, c_uint};
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::folders::{Process, entries};
use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Version {
    pub major: i32,
    pub minor: i32,
}

impl Version {
    pub const OLDEST_MAJOR: i32 = 12;
    pub const NEWEST: Self = Self { major: 13, minor: 0 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// One of NVIDIA's libraries.
pub(super) struct Wanted {
    pub title: &'static str,
    /// The file's name without `.so`.
    pub stem: &'static str,
    /// That of a library which it later opens by bare name, and finds only if it is open already.
    pub companion: &'static str,
    /// The PyPI package, whose folder under `nvidia` has the same name up to CUDA 12.
    pub package: &'static str,
}

/// A library that stays open, because the functions taken from it are kept.
pub(super) struct Opened {
    library: Library,
    pub path: PathBuf,
    _companions: Vec<Opened>,
}

impl Opened {
    /// Nothing if there is no such library, and the loader's reason if the file is there but does not load.
    fn at(path: &Path) -> Option<Result<Self, String>> {
        let is_bare = path.components().count() == 1;
        // SAFETY: NVIDIA's libraries have no initialisers or finalisers that ask anything of the caller.
        match unsafe { Library::new(path) } {
            Ok(library) => Some(Ok(Self { library, path: path.to_owned(), _companions: Vec::new() })),
            Err(_) if is_bare || !path.exists() => None,
            Err(error) => Some(Err(std::error::Error::source(&error).unwrap_or(&error).to_string())),
        }
    }

    /// # Safety
    /// `F` is the function's type, and is not called once `self` is gone.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.library.get::<F>(name.as_bytes()) }
            .map(|symbol| *symbol)
            .map_err(|_| format!("it lacks {name}"))
    }
}

impl Wanted {
    /// The first copy that `bind` accepts and that is neither too old nor of a newer CUDA than the driver's.
    pub fn find<T>(
        &self,
        driver: Version,
        bind: impl Fn(Opened) -> Result<(T, Version), String>,
    ) -> Result<T> {
        let mut refused = String::new();
        for path in self.candidates() {
            let reason = match self.open(&path).map(|opened| opened.and_then(&bind)) {
                None => continue,
                Some(Ok((_, version))) if version.major > driver.major => {
                    format!("it is version {version}, newer than the driver's CUDA {driver}")
                }
                Some(Ok((_, version))) if version.major < Version::OLDEST_MAJOR => {
                    format!("version {version} is too old")
                }
                Some(Ok((library, _))) => return Ok(library),
                Some(Err(reason)) => reason,
            };
            refused += &format!("\n  {} cannot be used: {reason}", path.display());
        }
        let major = driver.major.min(Version::NEWEST.major);
        Err(Error::device(format!(
            "no usable {} was found ({}.so.{major}); run `pip install {}` with the Python that is on PATH, \
             or install the CUDA {major} toolkit and set CUDA_HOME{refused}",
            self.title,
            self.stem,
            self.requirement(major),
        )))
    }

    pub fn requirement(&self, major: i32) -> String {
        let package = self.package.replace('_', "-");
        if major == 12 { format!("nvidia-{package}-cu12") } else { format!("'nvidia-{package}=={major}.*'") }
    }

    /// The first copy that `bind` accepts of a library whose version is not CUDA's, or why each was refused.
    pub fn find_version<T>(
        &self,
        major: u32,
        bind: impl Fn(Opened) -> Result<T, String>,
    ) -> Result<T, String> {
        // The name without a version comes last, since it may belong to an older release.
        let names = [format!("{}.so.{major}", self.stem), format!("{}.so", self.stem)];
        let mut reasons = indexmap::IndexSet::new();
        for opened in
            names.into_iter().flat_map(|name| self.paths(vec![name])).filter_map(|it| self.open(&it))
        {
            match opened.and_then(&bind) {
                Ok(library) => return Ok(library),
                Err(reason) => _ = reasons.insert(reason),
            }
        }
        Err(Vec::from_iter(reasons).join("; "))
    }

    fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        let versions = (Version::OLDEST_MAJOR..=Version::NEWEST.major).rev().map(|major| format!(".{major}"));
        let names: Vec<String> = [String::new()]
            .into_iter()
            .chain(versions)
            .map(|suffix| format!("{}.so{suffix}", self.stem))
            .collect();
        self.paths(names)
    }

    /// Bare names come first, which the system looks up in LD_LIBRARY_PATH and its own folders.
    fn paths(&self, names: Vec<String>) -> impl Iterator<Item = PathBuf> {
        let folders = [PathBuf::new()].into_iter().chain(Process::current().folders(self.package));
        folders.flat_map(move |folder| names.iter().map(|name| folder.join(name)).collect::<Vec<_>>())
    }

    fn open(&self, path: &Path) -> Option<Result<Opened, String>> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty() && path.exists());
        let companions =
            folder.map_or_else(Vec::new, |folder| entries(folder, &format!("{}.so.", self.companion)));
        let _companions = companions.iter().filter_map(|path| Opened::at(path)?.ok()).collect();
        Some(Opened::at(path)?.map(|opened| Opened { _companions, ..opened }))
    }
}

/// The first copy of the driver that is not a toolkit's stub, or else the path of a stub if there is one.
///
/// A stub is closed before the next copy is opened, since it answers to the name `libcuda.so.1` while it is open.
pub(super) fn open_driver() -> Result<Opened, Option<PathBuf>> {
    const STUB_LIBRARY: c_int = 34;
    // A stub is often linked under the driver's own name too, and then hides it from the system's search.
    let debian = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let system = [&debian, "/usr/lib64", "/usr/lib", "/usr/lib/wsl/lib", "/usr/local/nvidia/lib64"];
    let folders = Process::current().list("LD_LIBRARY_PATH").into_iter().chain(system.map(PathBuf::from));
    let names = ["libcuda.so", "libcuda.so.1"].map(PathBuf::from);
    let mut stub = None;
    for path in names.into_iter().chain(folders.map(|folder| folder.join("libcuda.so.1"))) {
        let Some(Ok(file)) = Opened::at(&path) else { continue };
        // SAFETY: the type is that of cuda.h, and the call takes no pointers.
        match unsafe { file.function::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit").map(|init| init(0)) }
        {
            Ok(STUB_LIBRARY) | Err(_) => stub = stub.or(Some(path)),
            Ok(_) => return Ok(file),
        }
    }
    Err(stub)
}
