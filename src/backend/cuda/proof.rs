//! Remembers that the self-test has passed on a kind of GPU, and until then says that it should be run.

use std::sync::atomic::{AtomicBool, Ordering};

use super::cache::Cache;
use super::driver::{Driver, Gpu};
use super::fast_paths::FastPaths;
use crate::backend::World;
use crate::error::Result;

const NOTE: &str = "this back end has so far run only against a stand-in for the driver; check this GPU with \
                    `halfpass doctor --self-test --device cuda`, and a pass ends this note";

pub(super) struct Proof {
    /// What a pass holds for.
    key: String,
    is_missing: bool,
}

impl Proof {
    pub fn look_up(cache: Option<&Cache>, driver: Driver, gpu: &Gpu, paths: FastPaths) -> Self {
        // The driver's API tells only which CUDA it supports, not its own release.
        let release = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        let (ours, Gpu { name, sm, .. }) = (env!("CARGO_PKG_VERSION"), gpu);
        let key = |paths: FastPaths| {
            format!("halfpass {ours}\n{name}, sm_{sm}\nCUDA {}\n{release}{paths:?}\n", driver.version)
        };
        // A pass with a fast path off says nothing of that path.
        let has_passed = |paths| cache.is_some_and(|cache| cache.has_passed(&key(paths)));
        Self { key: key(paths), is_missing: !has_passed(paths) && !has_passed(FastPaths::ALL) }
    }

    /// Leaves it to the first rank to speak for all.
    pub fn share(&mut self, world: &World) -> Result<()> {
        self.is_missing = world.any(self.is_missing)? && world.is_first();
        Ok(())
    }

    pub fn record(&mut self, cache: Option<&Cache>) {
        self.is_missing = false;
        cache.into_iter().for_each(|cache| cache.record_pass(&self.key));
    }

    /// A process gets it once, however many sessions it opens.
    pub fn take_note(&self) -> Option<String> {
        static SAID: AtomicBool = AtomicBool::new(false);
        (self.is_missing && !SAID.swap(true, Ordering::Relaxed)).then(|| NOTE.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs CUDA"]
    fn a_pass_holds_only_for_its_gpu_driver_and_fast_paths() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, driver) = (Cache::new(folder.path().join("new")), Driver::get().unwrap());
        let (mut gpu, without) = (driver.gpu(0).unwrap(), FastPaths { cudnn: false, ..FastPaths::ALL });
        let look_up = |driver, gpu: &Gpu, paths| Proof::look_up(Some(&cache), driver, gpu, paths);

        look_up(driver, &gpu, without).record(Some(&cache));
        assert!(!look_up(driver, &gpu, without).is_missing);
        let mut proof = look_up(driver, &gpu, FastPaths::ALL);
        assert!(proof.is_missing);
        proof.record(Some(&cache));
        assert_eq!(proof.take_note(), None);
        assert!(!look_up(driver, &gpu, FastPaths { graphs: false, ..without }).is_missing);

        let mut updated = driver;
        updated.version.minor += 1;
        assert!(look_up(updated, &gpu, FastPaths::ALL).is_missing);
        gpu.name += " of another kind";
        assert!(look_up(driver, &gpu, FastPaths::ALL).is_missing);
    }
}
