//! Loads, stores and atomics in every address space.

use std::ops::Range;
use std::sync::Mutex;

use super::Block;
use super::lanes::each;
use super::program::{Access, AccessKind, Step, ZERO, window};
use super::warp::Warp;
use crate::ptx::Space;
use crate::status::{Fault, Status};

/// What a thread is about to do to some bytes.
#[derive(Clone, Copy)]
pub struct Touch {
    pub thread: usize,
    pub len: usize,
    pub writes: bool,
    /// An atomic, which is checked as a read but also writes.
    pub updates: bool,
    /// Whether to look for an earlier access that races with this one.
    pub checked: bool,
    /// Whether later accesses can race with this one.
    pub recorded: bool,
}

impl Touch {
    /// An ordinary load or store.
    pub fn plain(thread: usize, len: usize, writes: bool) -> Self {
        Self { thread, len, writes, updates: false, checked: true, recorded: true }
    }
}

/// An earlier access by another thread that nothing orders before this one.
#[derive(Clone, Copy)]
pub struct Race {
    pub space: &'static str,
    /// The other thread's linear index in its block.
    pub thread: u64,
    pub same_block: bool,
    pub wrote: bool,
}

impl Race {
    #[cold]
    fn fault(self) -> Fault {
        let Self { space, thread, .. } = self;
        let action = if self.wrote { "wrote" } else { "read" };
        let order = if self.same_block { "with no barrier since" } else { "in another block" };
        Fault::undefined(format_args!(
            "data race in {space} memory: thread {thread} {action} these bytes {order}"
        ))
    }
}

/// The host address of bytes that passed the bounds and initialisation checks.
pub type Located = Result<(*mut u8, Option<Race>), Fault>;

/// Refuses bytes that another thread races for.
#[inline(always)]
pub fn alone((start, race): (*mut u8, Option<Race>)) -> Result<*mut u8, Fault> {
    race.map_or(Ok(start), |race| Err(race.fault()))
}

/// Makes atomics of kernels on different streams atomic too.
static ATOMICS: Mutex<()> = Mutex::new(());

impl Block<'_> {
    /// An error names the lane at fault.
    pub(super) fn access(
        &mut self,
        warp: &mut Warp,
        step: &Step,
        access: &Access,
        lanes: u32,
    ) -> Result<(), (usize, Fault)> {
        let _lock = matches!(access.kind, AccessKind::Atomic(_)).then(|| ATOMICS.lock());
        // Every lane reads the same parameter, so one lane's result serves the whole warp.
        let uniform = access.space == Space::Param && step.sources[0] == ZERO && lanes == warp.live;
        let visited = if uniform { lanes & lanes.wrapping_neg() } else { lanes };
        match access.ty.bytes() {
            1 => self.access_lanes::<1>(warp, step, access, visited),
            2 => self.access_lanes::<2>(warp, step, access, visited),
            4 => self.access_lanes::<4>(warp, step, access, visited),
            _ => self.access_lanes::<8>(warp, step, access, visited),
        }?;
        if uniform {
            for &register in &access.values {
                let row = warp.row_mut(register);
                *row = [row[visited.trailing_zeros() as usize]; _];
            }
        }
        Ok(())
    }

    fn access_lanes<const WIDTH: usize>(
        &mut self,
        warp: &mut Warp,
        step: &Step,
        access: &Access,
        lanes: u32,
    ) -> Result<(), (usize, Fault)> {
        let len = WIDTH * access.values.len();
        let writes = matches!(access.kind, AccessKind::Store);
        let checked = !access.may_race;
        let updates = matches!(access.kind, AccessKind::Atomic(_));
        let recorded = checked && !updates;
        let sign = if access.ty.is_signed() { 1 << (WIDTH * 8 - 1) } else { 0u64 };
        let read = |element: &[u8; WIDTH]| {
            let mut bytes = [0; 8];
            bytes[..WIDTH].copy_from_slice(element);
            (u64::from_le_bytes(bytes) ^ sign).wrapping_sub(sign)
        };
        let narrow = |value: u64| -> [u8; WIDTH] { std::array::from_fn(|byte| value.to_le_bytes()[byte]) };
        for lane in each(lanes) {
            let address = warp.row(step.sources[0])[lane].wrapping_add(access.offset);
            let touch = Touch { thread: warp.first_thread + lane, len, writes, updates, checked, recorded };
            let (start, race) =
                self.locate(warp, access.space, address, touch).map_err(|fault| (lane, fault))?;
            let element = |index: usize| start.cast::<[u8; WIDTH]>().wrapping_add(index);
            // SAFETY: `locate` found `len` bytes at `start`, and gives parameters only to loads.
            unsafe {
                let values = access.values.iter().enumerate();
                if let Some(race) = race {
                    // Storing what is there already is harmless, as when many threads raise one flag.
                    let is_there = |(index, &value)| *element(index) == narrow(warp.row(value)[lane]);
                    if !(writes && values.clone().all(is_there)) {
                        return Err((lane, race.fault()));
                    }
                }
                match &access.kind {
                    AccessKind::Load => {
                        values.for_each(|(at, &to)| warp.row_mut(to)[lane] = read(&*element(at)))
                    }
                    AccessKind::Store => {
                        values.for_each(|(at, &from)| *element(at) = narrow(warp.row(from)[lane]))
                    }
                    AccessKind::Atomic(_) if address >> 32 == window(Space::Param) >> 32 => {
                        return Err((
                            lane,
                            Fault::new(Status::IllegalAddress, "atomic on a kernel parameter"),
                        ));
                    }
                    AccessKind::Atomic(update) => {
                        let old = read(&*element(0));
                        let new =
                            update(old, warp.row(step.sources[1])[lane], warp.row(step.sources[2])[lane]);
                        *element(0) = narrow(new);
                        warp.row_mut(access.values[0])[lane] = old;
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn locate(&mut self, warp: &mut Warp, space: Space, address: u64, touch: Touch) -> Located {
        let len = touch.len;
        aligned(address, len)?;
        let space = match space {
            Space::Generic => [Space::Shared, Space::Local, Space::Param]
                .into_iter()
                .find(|&space| window(space) >> 32 == address >> 32)
                .unwrap_or(Space::Global),
            explicit => explicit,
        };
        let offset = address as u32 as usize;
        match space {
            Space::Generic | Space::Global => self.global.locate(address, touch),
            Space::Shared => self.shared.locate(offset, touch),
            Space::Local => {
                let frame = self.launch.kernel.local_bytes;
                let bytes = inside(offset, len, frame, "local memory")?;
                let lane = touch.thread - warp.first_thread;
                Ok((warp.storage.local[lane * frame..][bytes].as_mut_ptr(), None))
            }
            Space::Param if touch.writes => {
                Err(Fault::new(Status::IllegalAddress, "write to a kernel parameter"))
            }
            Space::Param => {
                let parameters = &self.launch.parameters;
                Ok((
                    parameters[inside(offset, len, parameters.len(), "parameters")?].as_ptr().cast_mut(),
                    None,
                ))
            }
        }
    }
}

#[inline(always)]
pub fn aligned(address: u64, len: usize) -> Result<(), Fault> {
    if address as usize & (len - 1) == 0 {
        return Ok(());
    }
    Err(Fault::new(Status::Misaligned, format_args!("misaligned access of {len} bytes at {address:#x}")))
}

#[inline(always)]
pub fn inside(offset: usize, len: usize, size: usize, what: &str) -> Result<Range<usize>, Fault> {
    if offset + len <= size { Ok(offset..offset + len) } else { Err(outside(offset, len, size, what)) }
}

#[cold]
fn outside(offset: usize, len: usize, size: usize, what: &str) -> Fault {
    let message = format!("out-of-bounds access of {len} bytes at offset {offset} in {size} bytes of {what}");
    Fault::new(Status::IllegalAddress, message)
}
