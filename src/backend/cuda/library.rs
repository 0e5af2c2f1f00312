//! Finds a copy of NVRTC or cuBLAS that suits the driver.
//!
//! cudarc takes the first library of a name that the system offers, whatever its version, and panics if there is
//! none. Machines often have several, in folders that the system does not search, so these two are opened here.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::Library;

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
    _companions: Vec<Library>,
}

impl Opened {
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
            "no usable {} was found ({}.so.{major}); run `pip install {}` in the active virtualenv or conda \
             environment, or install the CUDA {major} toolkit and set CUDA_HOME{refused}",
            self.title,
            self.stem,
            self.requirement(major),
        )))
    }

    pub fn requirement(&self, major: i32) -> String {
        let package = self.package.replace('_', "-");
        if major == 12 { format!("nvidia-{package}-cu12") } else { format!("'nvidia-{package}=={major}.*'") }
    }

    /// The first copy of a library whose version is not CUDA's.
    pub fn open_version(&self, major: u32) -> Option<Result<Opened, String>> {
        let names = vec![format!("{}.so.{major}", self.stem), format!("{}.so", self.stem)];
        self.paths(names).find_map(|path| self.open(&path))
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
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let roots =
            ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
        let folders = roots.chain(["/usr/local/cuda".into()]).flat_map(|root| self.folders_in(&root));
        let folders = [PathBuf::new()].into_iter().chain(folders);
        folders.flat_map(move |folder| names.iter().map(|name| folder.join(name)).collect::<Vec<_>>())
    }

    /// Where a Python environment or a toolkit keeps the library.
    fn folders_in(&self, root: &Path) -> Vec<PathBuf> {
        let wheels = entries(&root.join("lib"), "python").into_iter().flat_map(|python| {
            ["cu13", self.package].map(|name| python.join("site-packages/nvidia").join(name).join("lib"))
        });
        wheels.chain([root.join("lib64"), root.join("lib")]).collect()
    }

    /// Nothing if there is no such library, and the loader's reason if the file is there but does not load.
    fn open(&self, path: &Path) -> Option<Result<Opened, String>> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        if folder.is_some() && !path.exists() {
            return None;
        }
        // SAFETY: NVIDIA's libraries have no initialisers or finalisers that ask anything of the caller.
        let load = |path: &Path| unsafe { Library::new(path) };
        let companions =
            folder.map_or_else(Vec::new, |folder| entries(folder, &format!("{}.so.", self.companion)));
        let companions = companions.iter().filter_map(|path| load(path).ok()).collect();
        match load(path) {
            Ok(library) => Some(Ok(Opened { library, path: path.to_owned(), _companions: companions })),
            Err(error) => {
                folder.map(|_| Err(std::error::Error::source(&error).unwrap_or(&error).to_string()))
            }
        }
    }
}

/// The entries of a folder whose names begin with `prefix`, in order.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut found: Vec<PathBuf> = all
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    found.sort();
    found
}
