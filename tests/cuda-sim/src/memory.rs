//! Device memory: allocations at addresses that the host cannot use, each with its shadow state.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use crate::settings::SETTINGS;
use crate::status::{Fault, Result, Status};

pub const FIRST_ADDRESS: u64 = 0x2000_0000_0000;
/// Addresses are never reused, and this much space after each allocation stays unmapped.
const GAP: u64 = 1 << 20;
/// The bits of a shadow word that say which of its four bytes have ever been written.
pub const INITIALISED: u64 = 0xf;

static ALLOCATIONS: RwLock<BTreeMap<u64, Arc<Allocation>>> = RwLock::new(BTreeMap::new());

/// Zeroed host memory, aligned to 16 bytes, whose pages cost nothing until they are touched.
pub struct Buffer {
    pub start: *mut u8,
    pub len: usize,
}

// SAFETY: like real device memory, a buffer holds plain bytes whose users are ordered by their streams.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(len: usize) -> Result<Self> {
        let layout = Self::layout(len).ok_or(Status::OutOfMemory)?;
        // SAFETY: the layout is never empty.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() { Err(Status::OutOfMemory) } else { Ok(Self { start, len }) }
    }

    fn layout(len: usize) -> Option<Layout> {
        Layout::from_size_align(len.max(16), 16).ok()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this pointer with this layout.
        unsafe { dealloc(self.start, Self::layout(self.len).expect("checked in new")) }
    }
}

pub struct Allocation {
    pub address: u64,
    pub len: usize,
    /// Empty, like the shadow, when work is only recorded.
    pub data: Buffer,
    /// One `u64` for every four bytes. Above `INITIALISED` it describes the last access by a kernel.
    shadow: Buffer,
}

pub fn allocate(len: usize) -> Result<Arc<Allocation>> {
    static NEXT: AtomicU64 = AtomicU64::new(FIRST_ADDRESS + GAP);
    let held = if SETTINGS.records { 0 } else { len };
    let (data, shadow) = (Buffer::new(held)?, Buffer::new(held.div_ceil(4) * 8)?);
    // The driver promises 256-byte alignment, so give exactly that.
    let address = NEXT.fetch_add((len as u64).next_multiple_of(GAP) + GAP, Ordering::Relaxed) + 256;
    let allocation = Arc::new(Allocation { address, len, data, shadow });
    ALLOCATIONS.write().unwrap().insert(address, allocation.clone());
    Ok(allocation)
}

pub fn unmap(address: u64) {
    ALLOCATIONS.write().unwrap().remove(&address);
}

/// A range of bytes that lies inside one allocation.
#[derive(Clone)]
pub struct Span {
    pub allocation: Arc<Allocation>,
    pub offset: usize,
    pub len: usize,
}

pub fn find(address: u64, len: usize) -> std::result::Result<Span, Fault> {
    let allocations = ALLOCATIONS.read().unwrap();
    let nearest = allocations.range(..=address.saturating_add(GAP / 2)).next_back();
    let place = match nearest.map(|(_, allocation)| allocation) {
        Some(allocation) if allocation.holds(address, len) => {
            let offset = (address - allocation.address) as usize;
            return Ok(Span { allocation: allocation.clone(), offset, len });
        }
        Some(near) if address < near.address + near.len as u64 + GAP / 2 => {
            format!("offset {} of an allocation of {} bytes", address as i64 - near.address as i64, near.len)
        }
        _ => format!("{address:#x}, which is not allocated"),
    };
    Err(Fault::new(Status::IllegalAddress, format_args!("out-of-bounds access of {len} bytes at {place}")))
}

impl Allocation {
    #[inline(always)]
    pub fn holds(&self, address: u64, len: usize) -> bool {
        let offset = address.wrapping_sub(self.address) as usize;
        offset <= self.len && len <= self.len - offset
    }

    #[inline(always)]
    pub fn shadow(&self) -> &[Cell<u64>] {
        // SAFETY: the buffer is aligned, initialised and this long.
        unsafe { std::slice::from_raw_parts(self.shadow.start.cast(), self.shadow.len / 8) }
    }

    fn is_initialised(&self, byte: usize) -> bool {
        self.shadow()[byte / 4].get() >> (byte % 4) & 1 == 1
    }

    #[cold]
    pub fn uninitialised(&self, offset: usize) -> Fault {
        let len = self.len;
        Fault::undefined(format_args!(
            "uninitialised read at offset {offset} of an allocation of {len} bytes"
        ))
    }
}

impl Span {
    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { allocation: self.allocation.clone(), offset: self.offset + offset, len }
    }

    fn start(&self) -> *mut u8 {
        self.allocation.data.start.wrapping_add(self.offset)
    }

    /// Each shadow word under the span, with the bits of the bytes that the span covers.
    fn words(&self) -> impl Iterator<Item = (&Cell<u64>, u64)> {
        let (start, end) = (self.offset, self.offset + self.len);
        let words = self.allocation.shadow()[start / 4..end.div_ceil(4)].iter();
        words.zip(start / 4..).map(move |(word, index)| {
            let below = |byte: usize| (1u64 << byte.saturating_sub(index * 4).min(4)) - 1;
            (word, below(end) & !below(start))
        })
    }

    fn is_initialised(&self) -> bool {
        self.words().all(|(word, bytes)| word.get() & bytes == bytes)
    }

    pub fn read<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> std::result::Result<T, Fault> {
        if !self.is_initialised() {
            let first = (self.offset..).find(|&byte| !self.allocation.is_initialised(byte));
            return Err(self.allocation.uninitialised(first.unwrap_or(self.offset)));
        }
        // SAFETY: the span lies inside its allocation.
        Ok(reader(unsafe { std::slice::from_raw_parts(self.start(), self.len) }))
    }

    pub fn write(&self, writer: impl FnOnce(&mut [u8])) {
        self.words().for_each(|(word, bytes)| word.set(word.get() | bytes));
        // SAFETY: the span lies inside its allocation, and the stream orders its users.
        writer(unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) });
    }

    /// Copies the bytes together with their initialised state.
    pub fn copy_from(&self, source: &Self) {
        assert!(self.len == source.len);
        // SAFETY: both spans lie inside their allocations.
        unsafe { std::ptr::copy(source.start(), self.start(), self.len) };
        if source.is_initialised() {
            return self.write(|_| ());
        }
        for (to, from) in (self.offset..self.offset + self.len).zip(source.offset..) {
            let (word, bit) = (&self.allocation.shadow()[to / 4], 1 << (to % 4));
            word.set(if source.allocation.is_initialised(from) {
                word.get() | bit
            } else {
                word.get() & !bit
            });
        }
    }
}
