use std::io;

use super::{Folder, assert_fails};
use crate::formats::output::write_atomic_with;
use crate::formats::{Outputs, check_writable, write_atomic};

fn disk_fills(out: &mut dyn io::Write) -> io::Result<()> {
    out.write_all(&[0; 100_000])?;
    Err(io::ErrorKind::StorageFull.into())
}

#[test]
fn a_failed_write_leaves_the_old_file_and_no_litter() {
    let folder = Folder::new();
    let path = folder.write("a", "old");
    assert_fails(write_atomic_with(&path, disk_fills), &["a: cannot write it"]);
    assert_eq!((folder.read("a"), folder.files()), (b"old".to_vec(), vec!["a".to_owned()]));
}

#[test]
fn no_file_of_a_set_is_replaced_unless_all_are_written() {
    let folder = Folder::new();
    let path = folder.write("a", "old");
    let mut outputs = Outputs::default();
    outputs.stage(&path, |out| out.write_all(b"new")).unwrap();
    assert_fails(outputs.stage(&folder.path("./a"), |_| Ok(())), &["two outputs"]);
    assert_fails(outputs.stage(&folder.path("b"), disk_fills), &["b: cannot write it"]);
    drop(outputs);
    assert_eq!((folder.read("a"), folder.files()), (b"old".to_vec(), vec!["a".to_owned()]));
}

#[test]
fn temporary_files_are_cleared_unless_their_writer_lives() {
    let folder = Folder::new();
    let mut live = Outputs::default();
    live.stage(&folder.path("live"), |out| out.write_all(b"new")).unwrap();
    folder.write(".halfpass-killed.tmp", "half");
    folder.write("other.tmp", "not ours");
    write_atomic(&folder.path("a"), "").unwrap();
    live.commit().unwrap();
    assert_eq!(folder.files(), ["a", "live", "other.tmp"]);
}

#[test]
fn an_unwritable_path_is_noticed_without_writing() {
    let folder = Folder::new();
    assert_fails(check_writable(&folder.path("no/such")), &["folder does not exist"]);
    assert_fails(check_writable(&folder.path("")), &["is a folder"]);
    check_writable(&folder.path("fine")).unwrap();
    assert_eq!(folder.files(), [""; 0]);
}

#[cfg(unix)]
#[test]
fn links_and_permissions_are_kept() {
    use std::fs::{Permissions, set_permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = Folder::new();
    let mode = |name| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    set_permissions(folder.write("real", "old"), Permissions::from_mode(0o640)).unwrap();
    symlink("real", folder.path("link")).unwrap();
    write_atomic(&folder.path("link"), "new").unwrap();
    assert!(folder.path("link").is_symlink());
    assert_eq!((folder.read("real"), mode("real")), (b"new".to_vec(), 0o640));

    folder.write("plain", "");
    write_atomic(&folder.path("fresh"), "").unwrap();
    assert_eq!(mode("fresh"), mode("plain"));

    set_permissions(folder.path("real"), Permissions::from_mode(0o440)).unwrap();
    assert_fails(write_atomic(&folder.path("real"), ""), &["read-only"]);
}

#[cfg(target_os = "linux")]
#[test]
fn an_open_descriptor_is_written_through_and_not_replaced() {
    use std::os::fd::AsRawFd;

    let folder = Folder::new();
    let log = std::fs::OpenOptions::new().append(true).open(folder.write("log", "before ")).unwrap();
    write_atomic(format!("/dev/fd/{}", log.as_raw_fd()).as_ref(), "after").unwrap();
    assert_eq!(folder.read("log"), b"before after");
}
