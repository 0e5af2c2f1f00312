//! The verifier. A program that passes has these properties:
//!
//! - every variable that is read is declared or written, and a temporary is written before it is read;
//! - every known op has the slots and attribute types of its definition, and its floating inputs agree;
//! - every declared type agrees with the inferred one, and the outputs of unknown ops are declared;
//! - startup and main agree on the types of the variables that they share;
//! - the loss, the outputs and the weights name variables that fit.
//!
//! All faults are reported in one run. An op that reads the result of a faulty one is passed over.

mod declare;
mod program;
mod walk;

pub(crate) use declare::declare_temporaries;

use crate::concurrent::{OPS_WORTH_A_THREAD, both};
use crate::error::{Error, Fault, Result};
use crate::ir::Program;

/// Faults beyond these are only counted.
const MOST_FAULTS: usize = 200;

/// Checks a program, and returns its warnings.
///
/// # Errors
/// If the program is invalid; [`Error::faults`] then lists what is wrong.
pub fn verify(program: &Program) -> Result<Vec<Fault>> {
    analyse(program).map(|analysis| analysis.warnings)
}

struct Analysis {
    warnings: Vec<Fault>,
    startup: Vec<walk::Write>,
    main: Vec<walk::Write>,
}

fn analyse(program: &Program) -> Result<Analysis> {
    let check_startup = || {
        let (mut faults, mut warnings) = (Vec::new(), Vec::new());
        program::check_declarations(program, &mut faults, &mut warnings);
        (walk::startup(program, &mut faults, &mut warnings), faults, warnings)
    };
    let (mut main_faults, mut main_warnings) = (Vec::new(), Vec::new());
    let check_main = || walk::main(program, &mut main_faults, &mut main_warnings);
    let (main, (startup, mut faults, mut warnings)) =
        both(program.startup.ops.len() >= OPS_WORTH_A_THREAD, check_main, check_startup);
    faults.extend(main_faults);
    warnings.extend(main_warnings);
    if faults.is_empty() {
        return Ok(Analysis { warnings, startup, main });
    }
    let message = match faults.len() {
        1 => "the program has a fault".to_owned(),
        count if count <= MOST_FAULTS => format!("the program has {count} faults"),
        count => format!("the program has {count} faults; these are the first {MOST_FAULTS}"),
    };
    faults.truncate(MOST_FAULTS);
    Err(Error::with_faults(message, faults))
}

fn fault(place: impl Into<String>, message: String) -> Fault {
    Fault { place: place.into(), source: String::new(), message }
}
