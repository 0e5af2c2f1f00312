//! Reads the PTX and the resource figures out of a cubin, which is a 64-bit ELF file.

use std::collections::HashMap;
use std::ffi::CStr;

pub const MAGIC: &[u8] = b"\x7fELF";
pub const HEADER_BYTES: usize = 64;

pub struct Cubin {
    pub sm: u32,
    /// Present only when compiled with `-lineinfo`.
    pub ptx: Option<String>,
    pub resources: HashMap<String, Resources>,
}

/// What the machine code of one kernel needs for each thread.
#[derive(Clone, Copy, Default)]
pub struct Resources {
    pub registers: u32,
    pub stack_bytes: u32,
}

fn field(bytes: &[u8], offset: usize, width: usize) -> Option<usize> {
    Some(
        bytes
            .get(offset..)?
            .get(..width)?
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | usize::from(byte)),
    )
}

fn string(table: &[u8], offset: usize) -> Option<&str> {
    CStr::from_bytes_until_nul(table.get(offset..)?).ok()?.to_str().ok()
}

/// The size of the whole file, which ends with its section and program headers.
pub fn size(header: &[u8]) -> Option<usize> {
    let table_end = |start, entry| {
        field(header, start, 8)?.checked_add(field(header, entry, 2)? * field(header, entry + 2, 2)?)
    };
    Some(table_end(0x20, 0x36)?.max(table_end(0x28, 0x3a)?))
}

pub fn read(file: &[u8]) -> Option<Cubin> {
    let headers: Vec<_> = file.get(field(file, 0x28, 8)?..)?.chunks(64).take(field(file, 0x3c, 2)?).collect();
    let contents = |header| file.get(field(header, 0x18, 8)?..)?.get(..field(header, 0x20, 8)?);
    let names = contents(headers.get(field(file, 0x3e, 2)?)?)?;
    let name_of = |header| string(names, field(header, 0, 4)?);
    let section = |name| contents(headers.iter().find(|header| name_of(header) == Some(name))?);

    let mut resources = HashMap::<String, Resources>::new();
    let mut info = section(".nv.info").unwrap_or_default();
    while let [format, attribute, ..] = *info {
        let payload = if format == 4 { field(info, 2, 2)? } else { 0 };
        if let 0x2f | 0x12 = attribute {
            let name = field(section(".symtab")?, field(info, 4, 4)? * 24, 4)?;
            let entry = resources.entry(string(section(".strtab")?, name)?.to_owned()).or_default();
            let figure = if attribute == 0x2f { &mut entry.registers } else { &mut entry.stack_bytes };
            *figure = field(info, 8, 4)? as u32;
        }
        info = info.get(4 + payload..)?;
    }

    // Version 8 of the ABI moved the architecture to the second byte of the flags.
    let sm = field(file, if field(file, 8, 1)? >= 8 { 0x31 } else { 0x30 }, 1)? as u32;
    let ptx = section(".nv_debug_ptx_txt").map(|text| String::from_utf8_lossy(text).replace('\0', "\n"));
    Some(Cubin { sm, ptx, resources })
}
