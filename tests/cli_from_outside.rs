//! Compiles the command line as a crate of its own, which can reach only what the library makes public.

#[path = "../src/cli/mod.rs"]
#[expect(dead_code, unused_imports, reason = "that it compiles is the test")]
mod cli;
