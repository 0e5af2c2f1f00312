//! Turns Ctrl-C and SIGTERM into a request to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on these signals only raise the flag. A second Ctrl-C ends the process at once.
    ///
    /// A second SIGTERM does not, since supervisors often send one to the process and one to its group.
    pub fn catch(&self) -> Result<()> {
        let register = || {
            flag::register_conditional_default(SIGINT, self.0.clone())?;
            [SIGINT, SIGTERM]
                .into_iter()
                .try_for_each(|signal| flag::register(signal, self.0.clone()).map(drop))
        };
        register().map_err(|error| Error::new(ErrorKind::Training, format!("cannot catch signals: {error}")))
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
