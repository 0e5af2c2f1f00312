//! Memory: regions, and the bounds of what kernels touch in them.

use memmap2::{MmapMut, MmapRaw};

use crate::backend::Address;
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::kernel::{BufferId, View};

const HUGE_PAGE: usize = 2 << 20;

/// Whole pages, which the system commits when they are first touched.
pub(super) struct Region {
    pages: MmapRaw,
    len: usize,
}

impl Region {
    pub fn new(len: usize) -> Result<Self> {
        // The system aligns a mapping for huge pages only if its size is a multiple of theirs.
        let unit = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let pages =
            MmapMut::map_anon(len.max(1).checked_next_multiple_of(unit).unwrap_or(len)).map_err(|error| {
                Error::device(format!("cannot allocate {len} bytes of memory ({error}): try a smaller batch"))
            })?;
        #[cfg(target_os = "linux")]
        if len >= HUGE_PAGE {
            // Only advice: small pages work too.
            _ = pages.advise(memmap2::Advice::HugePage);
        }
        Ok(Self { pages: pages.into(), len })
    }

    pub fn start(&self) -> Pointer {
        Pointer(self.pages.as_mut_ptr())
    }

    /// Makes it at least `len` bytes long, forgetting what it held.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            *self = Self::new(len)?;
        }
        Ok(())
    }
}

/// An address in a region, which tasks share out among themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Pointer(*mut u8);

// SAFETY: it is only an address; whoever reads or writes there answers for that.
unsafe impl Send for Pointer {}
// SAFETY: as above.
unsafe impl Sync for Pointer {}

impl Pointer {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn new<T>(pointer: *mut T) -> Self {
        Self(pointer.cast())
    }

    /// Element `index` of an array of `T` that starts here.
    #[inline(always)]
    pub fn at<T>(self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }

    #[inline(always)]
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.at(bytes))
    }
}

/// The first of `len` bytes, if all lie in a live region.
pub(super) fn locate(regions: &[Option<Region>], address: Address, len: usize) -> Result<Pointer> {
    let Address { region, offset } = address;
    match regions.get(region.0) {
        Some(Some(found)) if offset.checked_add(len).is_some_and(|end| end <= found.len) => {
            Ok(found.start().plus(offset))
        }
        _ => Err(Error::device(format!("{len} bytes at offset {offset} lie outside region {}", region.0))),
    }
}

/// Where the buffers of an executable are. Checking each access here, once, lets kernels use raw pointers.
pub(super) struct Buffers<'a> {
    pub regions: &'a [Option<Region>],
    pub addresses: &'a [Address],
}

impl Buffers<'_> {
    /// The first of `count` elements.
    pub fn elements(&self, buffer: BufferId, dtype: DType, first: usize, count: usize) -> Result<Pointer> {
        let address = self.addresses.get(buffer.0).filter(|address| address.offset % dtype.size() == 0);
        let address =
            address.ok_or_else(|| Error::device(format!("buffer {} has no aligned address", buffer.0)))?;
        let offset = address.offset.saturating_add(first.saturating_mul(dtype.size()));
        locate(self.regions, Address { offset, ..*address }, count.saturating_mul(dtype.size()))
    }

    /// The view's first element.
    pub fn view(&self, view: &View) -> Result<Pointer> {
        self.elements(view.buffer, view.dtype, view.offset, extent(&view.shape, &view.strides))
    }

    /// The first element of a view that the kernel takes to be dense.
    pub fn dense(&self, view: &View) -> Result<Pointer> {
        self.elements(view.buffer, view.dtype, view.offset, view.len())
    }
}

/// How many elements there are from the first that is touched to the last.
pub(super) fn extent(shape: &[usize], strides: &[usize]) -> usize {
    let spans =
        shape.iter().zip(strides).map(|(size, &stride)| size.saturating_sub(1).saturating_mul(stride));
    spans.fold(1, usize::saturating_add)
}
