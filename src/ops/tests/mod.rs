//! Tests of every built-in op, driven by one table of cases.
//!
//! The table is `tests/paddle/*_cases.py`; `tests/data/ops` holds what Paddle gives for it.

mod behaviour;
mod hostile;
mod manual;
mod pir;
mod registry;
mod results;
mod scaling;
mod sequences;
mod table;
