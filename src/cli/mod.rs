//! The command line: flags, signals and printing. It uses only the public API, and nothing else in the crate prints.

#![allow(
    clippy::field_reassign_with_default,
    reason = "outside the library, options can be built no other way"
)]

mod audit;
mod bench;
mod console;
mod doctor;
mod flags;
mod inspect;
mod rewrite;
mod run;
mod settings;
mod signals;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use halfpass::{Error, ErrorKind, Result};

use self::console::Console;
pub use self::settings::Flags;

const EXAMPLES: &str = "\
Examples:
  halfpass rewrite main.pdmodel --startup startup.pdmodel --dtype fp16 -o half.json
  halfpass run net.json --optimizer adam --dtype bf16 --data train.safetensors --epochs 10
  halfpass bench net.json --optimizer adam --batch-size 64
  halfpass audit net.json --data train.safetensors --policy-out policy.json

Exit status: 0 on success, 1 for a bad input or a failed run, 2 for bad usage.";

/// A mixed-precision compiler for training programs.
#[derive(Debug, Parser)]
#[command(name = "halfpass", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Check(inspect::Check),
    Show(inspect::Show),
    Convert(inspect::Convert),
    Rewrite(Box<rewrite::Rewrite>),
    Run(Box<run::Run>),
    Bench(Box<bench::Bench>),
    Audit(Box<audit::Audit>),
    Doctor(doctor::Doctor),
    /// Print a script that completes commands and flags in a shell
    #[command(
        after_help = "Examples:\n  halfpass completions bash > ~/.local/share/bash-completion/completions/halfpass"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs the `halfpass` binary on the process's arguments. Not part of the library's API.
#[doc(hidden)]
pub fn command_line() -> ExitCode {
    command_line_with(std::env::args_os().collect()).into()
}

/// Runs the `halfpass` command, and returns its exit status. The first argument is the command's own name.
///
/// It takes over the process's signals, so call it only from a program's entry point.
pub fn command_line_with(arguments: Vec<OsString>) -> u8 {
    let mut console = Console::new();
    signals::survive_file_size_limit();
    let outcome = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli.command.execute(&mut console),
        Err(usage) => {
            let printed = usage.print().or_else(console::allow_closed_pipe);
            return if usage.use_stderr() { 2 } else { u8::from(printed.is_err()) };
        }
    };
    let flushed = console.finish();
    match outcome.and(flushed) {
        Ok(()) => {
            console.world.leave();
            0
        }
        Err(error) => fail(&error, &console),
    }
}

/// Reports an error once, and sees to it that no rank is left waiting for this one.
fn fail(error: &Error, console: &Console) -> u8 {
    let (world, status) = (console.world, if error.kind() == ErrorKind::Setting { 2 } else { 1 });
    if world.rank() == 0 {
        console.error(error.spelled(flags::as_flag));
    } else if world.is_cut_off_by(error) {
        // Most errors strike all ranks alike. The first then reports it, and ends this one meanwhile.
        std::thread::sleep(Duration::from_secs(1));
        console.error(format_args!("rank {}: {}", world.rank(), error.spelled(flags::as_flag)));
    }
    if world.is_cut_off_by(error) {
        world.abort(status);
    }
    world.leave();
    status
}

impl Command {
    fn execute(self, console: &mut Console) -> Result<()> {
        match self {
            Self::Check(command) => command.execute(console),
            Self::Show(command) => command.execute(console),
            Self::Convert(command) => command.execute(console),
            Self::Rewrite(command) => command.execute(console),
            Self::Run(command) => command.execute(console),
            Self::Bench(command) => command.execute(console),
            Self::Audit(command) => command.execute(console),
            Self::Doctor(command) => command.execute(console),
            Self::Completions { shell } => {
                // The generator panics when a write fails, so it gets a buffer.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "halfpass", &mut script);
                console.print(String::from_utf8_lossy(&script));
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_and_every_flag_has_help() {
        let mut cli = Cli::command();
        cli.clone().debug_assert();
        for command in cli.get_subcommands_mut() {
            let (name, help) = (command.get_name().to_owned(), command.render_help().to_string());
            assert!(help.contains(&format!("Examples:\n  halfpass {name}")), "{help}");
            for flag in command.get_arguments() {
                assert!(flag.get_help().is_some(), "{name}: {}", flag.get_id());
            }
        }
    }

    /// Flags may only be added: a line that changes or goes is a break.
    #[test]
    fn the_flags_are_as_released() {
        let mut lines = Vec::new();
        let mut cli = Cli::command().disable_help_subcommand(true);
        cli.build();
        for command in cli.get_subcommands() {
            for flag in command.get_arguments().filter(|flag| flag.get_id() != "help") {
                let mut words = vec![command.get_name().to_owned(), flag.to_string()];
                words.extend(flag.get_short().map(|letter| format!("or -{letter}")));
                words.extend(flag.is_required_set().then(|| "required".into()));
                words.extend(
                    matches!(flag.get_action(), clap::ArgAction::Append).then(|| "repeatable".into()),
                );
                if flag.get_action().takes_values() {
                    words.extend(flag.get_possible_values().iter().map(|it| it.get_name().to_owned()));
                    words.extend(
                        flag.get_default_values().iter().map(|it| format!("default={}", it.display())),
                    );
                }
                lines.push(words.join(" "));
            }
        }
        lines.sort();
        insta::with_settings!({ snapshot_path => "../../snapshots", prepend_module_to_snapshot => false }, {
            insta::assert_snapshot!("flags", lines.join("\n"));
        });
    }
}
