//! Compiles an executable's kernels, each with as few registers as it can do with.
//!
//! Fewer registers let more threads wait on memory together, but a kernel that has too few spills to memory itself.
//! So the ones that do are compiled again with twice as many, until they fit or have all that there are.

use super::Cuda;
use super::driver::{Function, Module};
use super::lower::{Declared, Lowered};
use crate::error::Result;

/// A kernel asks for at most 16 blocks a multiprocessor, which this many halvings bring to one.
pub(super) const FULLY_EASED: u32 = 4;
/// Two halvings take the tightest limit, 64 registers, beyond the 255 that a thread can have.
const EASINGS: [u32; 3] = [0, 1, FULLY_EASED];

pub(super) struct Compiled {
    /// For each kernel.
    pub functions: Vec<Function>,
    #[cfg_attr(not(test), expect(dead_code, reason = "they keep the functions loaded"))]
    pub modules: Vec<Module>,
}

impl Cuda {
    pub(super) fn compile_kernels(&self, Lowered { source, kernels, .. }: &Lowered) -> Result<Compiled> {
        let (mut functions, mut modules) = (vec![None; kernels.len()], Vec::new());
        for eased in EASINGS.into_iter().filter(|&eased| self.paths.occupancy || eased == FULLY_EASED) {
            let left = Vec::from_iter((0..kernels.len()).filter(|&index| functions[index].is_none()));
            if left.is_empty() {
                break;
            }
            let wanted: String =
                left.iter().map(|&index| format!("#define WANT_{}\n", kernels[index].name)).collect();
            let module =
                self.compile(&format!("#define EASED {eased}\n#define ONLY_SOME\n{wanted}{source}"))?;
            for index in left {
                let Declared { name, resident, shared_bytes } = &kernels[index];
                let function = module.function(name)?.with_shared_bytes(*shared_bytes)?;
                functions[index] =
                    (*resident <= 1 << eased || function.local_bytes()? == 0).then_some(function);
            }
            modules.push(module);
        }
        Ok(Compiled { functions: functions.into_iter().flatten().collect(), modules })
    }
}
