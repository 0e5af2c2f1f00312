//! Loads a cubin or PTX text, decoding every kernel so that nothing unknown survives until a launch.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::context::{Handle, Registry};
use crate::cubin::{self, Resources};
use crate::decode::decode;
use crate::exec::program::Kernel;
use crate::memory;
use crate::ptx::{self, Operand, Source, Space};
use crate::settings::{
    DEFAULT_SHARED_BYTES, MAX_PARAMETER_BYTES, MAX_THREADS, REGISTERS_PER_BLOCK, SETTINGS,
};
use crate::status::{Result, Status};

pub static FUNCTIONS: Registry<Function> = Registry::new();

#[derive(Default)]
pub struct Module {
    pub functions: HashMap<String, Handle>,
    /// The address and size of each `.global` and `.const` variable.
    pub globals: HashMap<String, (u64, usize)>,
}

pub struct Function {
    pub kernel: Arc<Kernel>,
    pub context: Handle,
    pub target: u32,
    /// Zero when loaded from PTX, which has no machine code to measure.
    pub resources: Resources,
    pub max_dynamic_shared_bytes: AtomicUsize,
}

impl Function {
    pub fn max_threads(&self) -> u32 {
        // Registers are handed out in eights per thread, and to warps in fours.
        let by_registers =
            REGISTERS_PER_BLOCK / self.resources.registers.max(1).next_multiple_of(8) / 128 * 128;
        self.kernel.max_threads.unwrap_or(MAX_THREADS).min(by_registers)
    }

    pub fn max_dynamic_shared_bytes(&self) -> usize {
        self.max_dynamic_shared_bytes.load(Ordering::Relaxed)
    }
}

fn invalid(reason: impl std::fmt::Display) -> Status {
    Status::InvalidPtx.because(format_args!("cannot load the module: {reason}"))
}

impl Module {
    pub fn load(image: &[u8], context: Handle) -> Result<Self> {
        let sm = SETTINGS.sm;
        let (text, resources) = if image.starts_with(cubin::MAGIC) {
            let cubin = cubin::read(image).ok_or(Status::InvalidImage)?;
            if cubin.sm / 10 != sm / 10 || cubin.sm > sm {
                return Err(Status::NoBinary
                    .because(format_args!("a cubin for sm_{} cannot run on sm_{sm}", cubin.sm)));
            }
            let missing =
                || Status::InvalidImage.because("the cubin carries no PTX; compile it with -lineinfo");
            (cubin.ptx.ok_or_else(missing)?, cubin.resources)
        } else {
            let text = str::from_utf8(image).ok().filter(|text| text.contains(".version"));
            (text.ok_or(Status::InvalidImage)?.to_owned(), HashMap::new())
        };
        let text = Arc::<str>::from(text);
        let source = ptx::parse(&text).map_err(invalid)?;
        if source.target > sm {
            return Err(invalid(format_args!("PTX for sm_{} cannot run on sm_{sm}", source.target)));
        }
        let mut module = Self::default();
        module.define_globals(&source)?;
        for function in source.functions.iter().filter(|function| function.is_kernel) {
            let (name, kernel) =
                (function.name, decode(&text, &source, &module.globals, function).map_err(invalid)?);
            if kernel.parameter_bytes() > MAX_PARAMETER_BYTES {
                return Err(invalid(format_args!(
                    "`{name}` has over {MAX_PARAMETER_BYTES} bytes of parameters"
                )));
            }
            let spare = DEFAULT_SHARED_BYTES.checked_sub(kernel.shared_bytes);
            let spare =
                spare.ok_or_else(|| invalid(format_args!("`{name}` declares too much shared memory")))?;
            let function = Function {
                kernel: Arc::new(kernel),
                context,
                target: source.target,
                resources: resources.get(name).copied().unwrap_or_default(),
                max_dynamic_shared_bytes: spare.into(),
            };
            module.functions.insert(name.to_owned(), FUNCTIONS.add(|_| function));
        }
        Ok(module)
    }

    fn define_globals(&mut self, source: &Source) -> Result {
        let variables = || source.variables.iter().filter(|variable| variable.space == Space::Global);
        for variable in variables() {
            self.globals.insert(
                variable.name.to_owned(),
                (memory::allocate(variable.bytes)?.address, variable.bytes),
            );
        }
        for variable in variables().filter(|_| !SETTINGS.records) {
            let mut contents = Vec::new();
            for item in &variable.initialiser {
                let value = match *item {
                    Operand::Name(name, offset) => {
                        self.globals.get(name).map(|found| found.0.wrapping_add_signed(offset))
                    }
                    _ => item.literal(variable.element),
                };
                let value = value
                    .ok_or_else(|| invalid(format_args!("unsupported initialiser of `{}`", variable.name)))?;
                contents.extend(&value.to_le_bytes()[..variable.element.bytes()]);
            }
            let span = memory::find(self.globals[variable.name].0, variable.bytes).expect("allocated above");
            span.write(|bytes| bytes[..contents.len()].copy_from_slice(&contents));
        }
        Ok(())
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.functions.values().for_each(|&handle| _ = FUNCTIONS.remove(handle));
        self.globals.values().for_each(|&(address, _)| memory::unmap(address));
    }
}
