//! The `halfpass` command.

/// A program is many small strings and lists; with the system's allocator a rewrite takes half as long again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    halfpass::command_line()
}
