//! Maps and sets with a fast hash. Passes look variables up by name all the time, and SipHash would dominate them.

pub(crate) use foldhash::{HashMap, HashSet};
