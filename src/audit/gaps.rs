//! What an audit does about ops that cannot run.

/// The part of a program that an audit could not run.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Unmeasured {
    /// Of the program's ops, from 0 to 1.
    pub share: f64,
    /// Says what is missing, and how to supply it.
    pub message: String,
}
