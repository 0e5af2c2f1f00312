//! Tests of the library and the command line, in one binary because linking is slow.
mod random_programs;

mod judge;
mod rewrite_cases;
