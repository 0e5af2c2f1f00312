//! A mixed-precision compiler for training programs.
