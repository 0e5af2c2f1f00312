//! Modules, functions and launches.

use std::ffi::{CStr, c_char, c_void};
use std::slice;
use std::sync::atomic::Ordering;

use super::{Out, call, put, require};
use crate::context::{self, Handle, Registry};
use crate::cubin;
use crate::exec::Launch;
use crate::module::{FUNCTIONS, Function, Module};
use crate::settings::{MAX_BLOCK, MAX_GRID, MAX_THREADS, SETTINGS};
use crate::status::{Result, Status};
use crate::stream::Stream;
use crate::work::Work;

static MODULES: Registry<Module> = Registry::new();

const MAX_DYNAMIC_SHARED_SIZE: u32 = 8;
const SHARED_MEMORY_CARVEOUT: u32 = 9;

unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    require(!pointer.is_null())?;
    // SAFETY: the caller gives a C string.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| Status::InvalidValue)
}

fn load(module: Out<Handle>, image: &[u8]) -> Result {
    let loaded = Module::load(image, context::current()?.handle)?;
    put(module, MODULES.add(|_| loaded))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const u8) -> u32 {
    call(|| {
        require(!image.is_null())?;
        // SAFETY: the image is a C string or a whole ELF file, whose header has a zero byte and gives its size.
        let image = unsafe {
            let string = CStr::from_ptr(image.cast()).to_bytes();
            if string.starts_with(cubin::MAGIC) {
                let size = cubin::size(slice::from_raw_parts(image, cubin::HEADER_BYTES));
                slice::from_raw_parts(image, size.ok_or(Status::InvalidImage)?)
            } else {
                string
            }
        };
        load(module, image)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoad(module: Out<Handle>, path: *const c_char) -> u32 {
    // SAFETY: the caller gives a C string.
    call(|| load(module, &std::fs::read(unsafe { text(path) }?).map_err(|_| Status::FileNotFound)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> u32 {
    call(|| {
        let module = MODULES.remove(module)?;
        if !module.globals.is_empty() {
            context::current()?.drain();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> u32 {
    // SAFETY: the caller gives a C string.
    call(|| {
        put(function, *MODULES.get(module)?.functions.get(unsafe { text(name) }?).ok_or(Status::NotFound)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetGlobal_v2(
    address: Out<u64>,
    bytes: Out<usize>,
    module: Handle,
    name: *const c_char,
) -> u32 {
    call(|| {
        // SAFETY: the caller gives a C string.
        let found = *MODULES.get(module)?.globals.get(unsafe { text(name) }?).ok_or(Status::NotFound)?;
        // One of the two results may be left out.
        put(address, found.0).or(put(bytes, found.1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<u32>, attribute: u32, function: Handle) -> u32 {
    call(|| {
        let function = FUNCTIONS.get(function)?;
        let answer = match attribute {
            0 => function.max_threads(),
            1 => function.kernel.shared_bytes as u32,
            2 | 7 => 0, // Constant memory and cache mode.
            3 => function.resources.stack_bytes,
            4 => function.resources.registers,
            5 | 6 => function.target, // The PTX and binary versions.
            MAX_DYNAMIC_SHARED_SIZE => function.max_dynamic_shared_bytes() as u32,
            SHARED_MEMORY_CARVEOUT => u32::MAX,
            _ => return Err(Status::InvalidValue),
        };
        put(value, answer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> u32 {
    call(|| {
        let function = FUNCTIONS.get(function)?;
        if attribute != MAX_DYNAMIC_SHARED_SIZE {
            return require(attribute == SHARED_MEMORY_CARVEOUT && (-1..=100).contains(&value));
        }
        require(value >= 0 && value as usize + function.kernel.shared_bytes <= SETTINGS.max_shared_bytes())?;
        function.max_dynamic_shared_bytes.store(value as usize, Ordering::Relaxed);
        Ok(())
    })
}

fn check_shape(function: &Function, grid: [u32; 3], block: [u32; 3], shared_bytes: usize) -> Result {
    let refuse = |status: Status, reason: String| {
        Err(status.because(format_args!("cannot launch `{}`: {reason}", function.kernel.name)))
    };
    let fits =
        |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
    if !fits(grid, MAX_GRID) {
        return refuse(Status::InvalidValue, format!("a grid of {grid:?} is out of range"));
    }
    let threads = if fits(block, MAX_BLOCK) { block.iter().product() } else { u32::MAX };
    if threads > function.kernel.max_threads.unwrap_or(MAX_THREADS) {
        refuse(Status::InvalidValue, format!("a block of {block:?} is out of range"))
    } else if let Some(required) = function.kernel.required_block.filter(|&required| required != block) {
        refuse(Status::InvalidValue, format!("it needs a block of {required:?}, not {block:?}"))
    } else if threads > function.max_threads() {
        refuse(Status::OutOfResources, format!("{threads} threads need too many registers"))
    } else if shared_bytes > function.max_dynamic_shared_bytes() {
        refuse(Status::InvalidValue, format!("{shared_bytes} bytes of dynamic shared memory are too many"))
    } else {
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> u32 {
    call(|| {
        let (function, stream) = (FUNCTIONS.get(function)?, Stream::get(stream)?);
        if function.context != stream.context.handle {
            return Err(
                Status::InvalidHandle.because("the kernel and the stream belong to different contexts")
            );
        } else if !extra.is_null() {
            return Err(Status::NotSupported.because("packed launch arguments are not supported"));
        }
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let dynamic_shared_bytes = shared_bytes as usize;
        check_shape(&function, grid, block, dynamic_shared_bytes)?;
        let kernel = function.kernel.clone();
        let mut parameters = vec![0; kernel.parameter_bytes()];
        for (index, range) in kernel.parameters.iter().enumerate() {
            // SAFETY: the caller gives one pointer for each parameter, to a value of that parameter's size.
            let argument = unsafe {
                require(!arguments.is_null() && !arguments.add(index).read().is_null())?;
                slice::from_raw_parts(arguments.add(index).read(), range.len())
            };
            parameters[range.clone()].copy_from_slice(argument);
        }
        stream.submit(Work::Kernel(Launch {
            kernel,
            resources: function.resources,
            grid,
            block,
            dynamic_shared_bytes,
            parameters,
        }))
    })
}
