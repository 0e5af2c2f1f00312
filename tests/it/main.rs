//! Tests of the library and the command line, in one binary because linking is slow.
mod random_programs;

mod ir_examples;
mod judge;
mod rewrite_cases;
