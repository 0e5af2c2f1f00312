//! Compiled kernels on disk. The cache only saves time, so any failure to use it counts as a miss.
//!
//! A file holds its whole key, the cubin, and a checksum of both: a damaged cubin must never reach the driver.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

const EXTENSION: &str = "kernels";
const PASSED: &str = "passed";
/// Beyond this many files, those that have gone unused longest are removed.
const MAX_FILES: usize = 256;

pub(super) struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn of_user() -> Option<Self> {
        let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let root = named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
        Some(Self::new(root.join("halfpass/cuda")))
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let path = self.path(key);
        let bytes = fs::read(&path).ok()?;
        let (content, checksum) = bytes.split_last_chunk()?;
        let cubin = content.strip_prefix(key.as_bytes())?.strip_prefix(b"\0")?;
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        (hash(content).to_le_bytes() == *checksum).then(|| cubin.to_vec())
    }

    pub fn put(&self, key: &str, cubin: &[u8]) {
        let _ = self.write(key, cubin).and_then(|()| self.trim());
    }

    /// Whether the self-test has passed on what `key` describes. Trimming leaves such records alone.
    pub fn has_passed(&self, key: &str) -> bool {
        fs::read(self.path(key).with_extension(PASSED)).is_ok_and(|recorded| recorded == key.as_bytes())
    }

    pub fn record_pass(&self, key: &str) {
        let path = self.path(key).with_extension(PASSED);
        let _ = fs::create_dir_all(&self.folder).and_then(|()| fs::write(path, key));
    }

    fn write(&self, key: &str, cubin: &[u8]) -> io::Result<()> {
        let mut content = [key.as_bytes(), b"\0", cubin].concat();
        content.extend(hash(&content).to_le_bytes());
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&content)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn trim(&self) -> io::Result<()> {
        let paths = self.folder.read_dir()?.flatten().map(|entry| entry.path());
        let ours = paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        let mut files: Vec<_> =
            ours.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).collect();
        files.sort();
        files.iter().rev().skip(MAX_FILES).try_for_each(|(_, path)| fs::remove_file(path))
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{:016x}.{EXTENSION}", hash(key.as_bytes())))
    }
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_foreign_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().join("new") };
        assert_eq!(cache.get("key"), None);
        cache.put("key", b"machine code");
        assert_eq!(cache.get("key").unwrap(), b"machine code");

        let whole = fs::read(cache.path("key")).unwrap();
        fs::write(cache.path("other"), &whole).unwrap();
        assert_eq!(cache.get("other"), None);
        for place in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[place] ^= 1;
            for damaged in [&flipped, &whole[..place]] {
                fs::write(cache.path("key"), damaged).unwrap();
                assert_eq!(cache.get("key"), None);
            }
        }
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_harmless() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache { folder: file.path().join("below a file") };
        cache.put("key", b"machine code");
        assert_eq!(cache.get("key"), None);
    }

    #[test]
    fn the_number_of_files_is_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into() };
        (0..MAX_FILES + 3).for_each(|key| cache.put(&key.to_string(), b"code"));
        assert_eq!(folder.path().read_dir().unwrap().count(), MAX_FILES);
    }
}
