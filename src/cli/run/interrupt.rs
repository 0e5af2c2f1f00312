//! Turns Ctrl-C and SIGTERM into a request to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on these signals only raise the flag.
    ///
    /// So does a second one, since supervisors such as `timeout` send one to the process and one to its group.
    pub fn catch(&self) -> Result<()> {
        let register = |signal| flag::register(signal, self.0.clone()).map(drop);
        let caught = [SIGINT, SIGTERM].into_iter().try_for_each(register);
        caught.map_err(|error| Error::new(ErrorKind::Training, format!("cannot catch signals: {error}")))
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
