//! The `halfpass` command.

fn main() -> std::process::ExitCode {
    halfpass::command_line()
}
