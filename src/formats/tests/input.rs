use std::fs::File;

use super::{Folder, assert_fails, utf16};
use crate::formats::input::Region;
use crate::formats::{limits, npy, read_text};

#[test]
fn text_is_utf8_or_marked_utf16_and_nothing_else_is_misread() {
    let (folder, text) = (Folder::new(), "{\n\"größe\": \"\u{2212}1\"}");
    let read = |bytes: &[u8]| read_text(&folder.write("a.json", bytes));
    let (little, marked) = (utf16(text), format!("\u{FEFF}{text}"));
    let big = Vec::from_iter(little.chunks(2).flat_map(|unit| [unit[1], unit[0]]));
    for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
        assert_eq!(read(bytes).unwrap(), text);
    }
    let utf32 = Vec::from_iter(marked.chars().flat_map(|c| u32::from(c).to_le_bytes()));
    for bytes in [&little[2..], &big[2..], &utf32] {
        assert_fails(read(bytes), &["a.json", "UTF-32, or UTF-16 without a byte order mark", "as UTF-8"]);
    }
    assert_fails(read(b"{\n\"gr\xF6\xDFe\": 1}"), &["a.json: line 2 is not UTF-8"]);
    assert_fails(read(&little[..little.len() - 1]), &["line 2 is not UTF-8 or UTF-16"]);
}

#[test]
fn a_file_that_grows_after_it_is_opened_is_not_read() {
    let folder = Folder::new();
    let path = folder.write("a", vec![7; 2 << 20]);
    let region = Region::open(&path, limits::TENSOR_FILE_BYTES).unwrap();
    assert_eq!(region.read().unwrap(), vec![7; 2 << 20]);
    File::options().write(true).open(&path).unwrap().set_len(3 << 20).unwrap();
    assert!(region.read().unwrap_err().starts_with("it changed while it was being read"));
}

#[test]
fn narrow_integers_are_widened_a_batch_at_a_time() {
    let header = "{'descr': '<u2', 'fortran_order': False, 'shape': (500000, 2)}\n";
    let mut bytes = [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    bytes.extend((0..1_000_000).flat_map(|value: u32| (value as u16).to_le_bytes()));
    let folder = Folder::new();
    let file = Region::open(&folder.write("a.npy", bytes), limits::TENSOR_FILE_BYTES).unwrap();
    let rows = npy::parse(&file).unwrap().read_rows(&[32_767, 32_768, 1]).unwrap();
    assert_eq!(rows.to_f64(), [65_534.0, 65_535.0, 0.0, 1.0, 2.0, 3.0]);
}
