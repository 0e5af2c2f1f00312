//! How much of the host's memory is left.

use std::fs::read_to_string;
use std::path::Path;

/// Asking the system reads several files, which takes longer than smaller allocations do.
const ASKED_FROM_BYTES: usize = 64 << 20;

/// Whether `bytes` more can be used. The allocator alone cannot tell, since Linux grants more than it has.
pub(crate) fn has_room(bytes: usize) -> bool {
    let is_granted = || Vec::<u8>::new().try_reserve_exact(bytes).is_ok();
    bytes < ASKED_FROM_BYTES || free_bytes().map_or_else(is_granted, |free| bytes as u64 <= free)
}

/// The least of what the machine, the control groups and the resource limits have left. Known only on Linux.
pub(crate) fn free_bytes() -> Option<u64> {
    free_bytes_from(&|path| read_to_string(path).ok())
}

fn free_bytes_from(read: &dyn Fn(&Path) -> Option<String>) -> Option<u64> {
    let number = |path: &Path, label: &str| -> Option<u64> {
        let text = read(path)?;
        text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
    };
    let mut left = vec![number(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024)];
    for (limit, used) in [("Max address space", "VmSize:"), ("Max data size", "VmData:")] {
        let used = number(Path::new("/proc/self/status"), used).unwrap_or(0) * 1024;
        left.push(number(Path::new("/proc/self/limits"), limit).map(|limit| limit.saturating_sub(used)));
    }
    for line in read(Path::new("/proc/self/cgroup")).unwrap_or_default().lines() {
        let (root, group, limit, used, prefix) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", group, "memory.max", "memory.current", ""),
            [_, "memory", group] => {
                ("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = Path::new(root).join(group);
            // The system gives up cached files before it refuses memory.
            let cached = ["active_file ", "inactive_file "]
                .map(|label| number(&folder.join("memory.stat"), &format!("{prefix}{label}")).unwrap_or(0));
            let used = number(&folder.join(used), "").unwrap_or(0).saturating_sub(cached.iter().sum());
            left.push(number(&folder.join(limit), "").map(|limit| limit.saturating_sub(used)));
        }
    }
    left.into_iter().flatten().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_decides_what_is_free() {
        let files = [
            ("/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"),
            ("/proc/self/cgroup", "0::/jobs/one\n"),
            ("/sys/fs/cgroup/jobs/one/memory.max", "max\n"),
            ("/sys/fs/cgroup/jobs/memory.max", "5000000\n"),
            ("/sys/fs/cgroup/jobs/memory.current", "3000000\n"),
            ("/sys/fs/cgroup/jobs/memory.stat", "anon 5\ninactive_file 600000\nactive_file 400000\n"),
            ("/proc/self/limits", "Max data size unlimited unlimited\nMax address space 2048000 unlimited\n"),
            ("/proc/self/status", "VmSize: 1000 kB\n"),
        ];
        let free = |known: usize| {
            let find = |path: &Path| files[..known].iter().find(|file| Path::new(file.0) == path);
            free_bytes_from(&|path| find(path).map(|file| file.1.to_owned()))
        };
        assert_eq!([0, 3, 6, 8].map(free), [None, Some(8_192_000), Some(3_000_000), Some(1_024_000)]);
    }
}
