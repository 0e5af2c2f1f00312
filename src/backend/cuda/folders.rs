//! The folders in which Python environments and toolkits keep NVIDIA's libraries. Python itself is never started.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::iter::successors;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

/// A longer chain of symbolic links is taken for a loop.
const MOST_LINKS: usize = 8;

/// What a process can tell of where it runs.
#[derive(Default)]
pub(super) struct Process {
    variables: Vec<(OsString, OsString)>,
    /// The running program, as it was called and as the system resolved it. It may be Python.
    programs: Vec<PathBuf>,
    /// The content of `/proc/self/maps`.
    maps: String,
    working_folder: PathBuf,
}

enum Place {
    /// Has `bin` and `lib`: a Python environment or a toolkit.
    Prefix(PathBuf),
    /// Has Python packages.
    Site(PathBuf),
}

impl Process {
    pub fn current() -> Self {
        let called = env::args_os().next().map(PathBuf::from).filter(|path| path.components().count() > 1);
        Self {
            variables: env::vars_os().collect(),
            programs: called.into_iter().chain(env::current_exe().ok()).collect(),
            maps: String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap_or_default()).into_owned(),
            working_folder: env::current_dir().unwrap_or_default(),
        }
    }

    /// Where the library of this wheel may be, best first. Up to CUDA 12, each wheel has a folder of its own.
    pub fn folders(&self, package: &str) -> IndexSet<PathBuf> {
        let wheels = |site: &Path| ["cu13", package].map(|name| site.join("nvidia").join(name).join("lib"));
        let folders = self.places().into_iter().flat_map(|place| match place {
            Place::Site(site) => wheels(&site).to_vec(),
            Place::Prefix(prefix) => {
                let own = [prefix.join("lib64"), prefix.join("lib")];
                sites_in(&prefix).iter().flat_map(|site| wheels(site)).chain(own).collect()
            }
        });
        folders.filter_map(|folder| folder.canonicalize().ok()).collect()
    }

    /// The folders that a variable lists.
    pub fn list(&self, name: &str) -> Vec<PathBuf> {
        let list = self.variable(name).unwrap_or_default();
        env::split_paths(&list).filter(|folder| !folder.as_os_str().is_empty()).collect()
    }

    fn variable(&self, name: &str) -> Option<PathBuf> {
        let found = self.variables.iter().find(|(known, value)| known == name && !value.is_empty());
        found.map(|(_, value)| value.into())
    }

    fn places(&self) -> Vec<Place> {
        let running = self.programs.iter().filter_map(|program| program.parent()).flat_map(environments_with);
        let named = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].map(|name| self.variable(name));
        let on_path = self.list("PATH").into_iter().flat_map(|bin| match bin.parent() {
            Some(root) if bin.ends_with("shims") => self.pyenv_versions(root),
            _ => environments_with(&bin),
        });
        let user = self.variable("PYTHONUSERBASE").or_else(|| Some(self.variable("HOME")?.join(".local")));
        let mut places = Vec::from_iter(self.own_site().map(Place::Site));
        places.extend(running.chain(named.into_iter().flatten()).map(Place::Prefix));
        places.extend(self.list("PYTHONPATH").into_iter().map(Place::Site));
        places.extend(on_path.map(Place::Prefix));
        places.extend(user.iter().flat_map(|user| sites_in(user)).map(Place::Site));
        places.push(Place::Prefix("/usr/local/cuda".into()));
        places
    }

    /// Where the Python package was imported from, if that is what runs.
    fn own_site(&self) -> Option<PathBuf> {
        self.maps.lines().find_map(|line| {
            let (site, _) = line[line.find('/')?..].rsplit_once("/halfpass/_native.")?;
            Some(site.into())
        })
    }

    /// Those that pyenv's shims would run. `3.12` stands for any `3.12.x`.
    fn pyenv_versions(&self, root: &Path) -> Vec<PathBuf> {
        let local = self.working_folder.ancestors().map(|folder| folder.join(".python-version"));
        let chosen = self.variable("PYENV_VERSION").map(|names| names.display().to_string());
        let chosen =
            chosen.or_else(|| local.chain([root.join("version")]).find_map(|it| fs::read_to_string(it).ok()));
        let (chosen, versions) = (chosen.unwrap_or_default(), root.join("versions"));
        let names = chosen.split([':', ' ', '\r', '\n']).filter(|name| !name.is_empty());
        names
            .flat_map(|name| [vec![versions.join(name)], entries(&versions, &format!("{name}."))].concat())
            .collect()
    }
}

/// The environment of the Python in this folder, if there is one, and those that it is a link into.
fn environments_with(bin: &Path) -> Vec<PathBuf> {
    let python = ["python3", "python"].into_iter().map(|name| bin.join(name)).find(|path| path.exists());
    let links = successors(python, |link| Some(link.parent()?.join(link.read_link().ok()?)));
    links.take(MOST_LINKS).filter_map(|python| Some(python.parent()?.join(".."))).collect()
}

/// Debian's Python installs under `local` and calls the folder `dist-packages`; Fedora's has `lib64` too.
fn sites_in(prefix: &Path) -> Vec<PathBuf> {
    let libs = ["local/lib", "local/lib64", "lib", "lib64"].map(|lib| prefix.join(lib));
    let pythons = libs.iter().flat_map(|lib| entries(lib, "python"));
    pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))).collect()
}

/// The entries of a folder whose names begin with `prefix`, in order.
pub(super) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut found: Vec<PathBuf> = all
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    found.sort();
    found
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Each of `SITES` has a wheel, and each of `PYTHONS` an interpreter.
    struct Machine(tempfile::TempDir);

    const SITES: [&str; 9] = [
        "venv/lib/python3.12/site-packages",
        "conda/lib/python3.11/site-packages",
        "usr/local/lib/python3.11/dist-packages",
        "home/.local/lib/python3.11/site-packages",
        "pyenv/versions/3.1.4/lib/python3.1/site-packages",
        "pyenv/versions/3.12.1/lib/python3.12/site-packages",
        "pyenv/versions/tools/lib/python3.13/site-packages",
        "no python/lib/python3.12/site-packages",
        "a target",
    ];
    const PYTHONS: [&str; 3] = ["venv/bin/python", "conda/bin/python3", "usr/bin/python3"];

    impl Machine {
        fn new() -> Self {
            let machine = Self(tempfile::tempdir().unwrap());
            let make = |folder: &Path| fs::create_dir_all(machine.path("").join(folder)).unwrap();
            SITES.iter().for_each(|site| make(&Path::new(site).join("nvidia/cublas/lib")));
            ["links", "pyenv/shims", "no python/bin", "work/below"].iter().for_each(|it| make(it.as_ref()));
            for python in PYTHONS {
                make(Path::new(python).parent().unwrap());
                fs::write(machine.path(python), "").unwrap();
            }
            symlink("../conda/bin/python3", machine.path("links/python")).unwrap();
            machine
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().canonicalize().unwrap().join(name)
        }

        /// `@` in a value stands for the machine's root.
        fn with(&self, variables: &[(&str, &str)]) -> Process {
            let root = self.path("").display().to_string();
            let variables =
                variables.iter().map(|(name, value)| (name.into(), value.replace('@', &root).into()));
            Process { variables: variables.collect(), ..Process::default() }
        }

        /// The positions in `SITES` of the wheels that are found.
        fn found(&self, process: &Process) -> Vec<usize> {
            let wheels = SITES.map(|site| self.path(site).join("nvidia/cublas/lib"));
            let folders = process.folders("cublas");
            folders.iter().filter_map(|folder| wheels.iter().position(|wheel| wheel == folder)).collect()
        }
    }

    #[test]
    fn an_environment_need_only_be_on_the_path() {
        let machine = Machine::new();
        for (variables, expected) in [
            (&[("PATH", "@no python/bin::@missing")][..], &[][..]),
            (&[("PATH", "@venv/bin:@conda/bin/:@usr/bin:@venv/bin")], &[0, 1, 2]),
            (&[("PATH", "@links")], &[1]),
            (&[("PATH", "@venv/bin"), ("CONDA_PREFIX", "@conda"), ("HOME", "@home")], &[1, 0, 3]),
            (&[("PYTHONUSERBASE", "@venv"), ("HOME", "@home")], &[0]),
            (&[("PATH", "@venv/bin"), ("PYTHONPATH", "@work:@a target")], &[8, 0]),
        ] {
            assert_eq!(machine.found(&machine.with(variables)), expected, "{variables:?}");
        }
        let folders = machine.with(&[("PATH", "@conda/bin")]).folders("cublas");
        assert!(folders.contains(&machine.path("conda/lib")), "conda's own packages are there");
    }

    #[test]
    fn the_shims_of_pyenv_lead_to_the_version_that_is_chosen() {
        let machine = Machine::new();
        let mut process = machine.with(&[("PATH", "@pyenv/shims")]);
        process.working_folder = machine.path("work/below");
        fs::write(machine.path("pyenv/version"), "3.1\n").unwrap();
        assert_eq!(machine.found(&process), [4]);
        fs::write(machine.path("work/.python-version"), "tools\n").unwrap();
        assert_eq!(machine.found(&process), [6]);
        process.variables.push(("PYENV_VERSION".into(), "3.12.1:tools".into()));
        assert_eq!(machine.found(&process), [5, 6]);
    }

    #[test]
    fn the_running_interpreter_comes_first() {
        let machine = Machine::new();
        let mut process = machine.with(&[("CONDA_PREFIX", "@conda")]);
        process.programs = vec![machine.path("venv/bin/python"), machine.path("usr/bin/python3.11")];
        assert_eq!(machine.found(&process), [0, 2, 1]);
        let module = machine.path("a target/halfpass/_native.abi3.so");
        process.maps = format!(
            "1000-2000 rw-p 00000000 00:00 0 \n2000-3000 r-xp 00000000 fe:00 42    {}\n",
            module.display()
        );
        assert_eq!(machine.found(&process), [8, 0, 2, 1]);
    }
}
