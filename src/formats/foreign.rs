//! Recognises files that people bring by mistake, and says what to do with them.

const PICKLE: &str = "this is a Python pickle, such as Paddle's .pdparams, which only Python can read. \
    There, `halfpass.paddle.from_state_dict` opens it with paddle.load and finds the variable for each key, \
    and `halfpass.write_tensors` or safetensors' save_file writes the result";

/// What the file is and how to make it usable, if its first bytes tell.
pub(super) fn explain(bytes: &[u8]) -> Option<String> {
    let message = match bytes {
        [] => "the file is empty",
        [0x80, 2..=5, b'}' | b']' | b'c' | b'(' | 0x95 | 0x8A, ..] => PICKLE,
        [0x1F, 0x8B, 8, ..] => "this is a gzip file; unpack it first, with gunzip",
        [0x89, b'H', b'D', b'F', ..] => "this is an HDF5 file; save its arrays with numpy.savez",
        [b'P', b'A', b'R', b'1', ..] => "this is a Parquet file; save the table as CSV",
        [0xD0, 0xCF, 0x11, 0xE0, ..] => "this is an Excel workbook; save the sheet as CSV",
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
        }
        _ => return None,
    };
    Some(message.to_owned())
}
