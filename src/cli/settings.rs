//! The commands' flags for another front end, so that a setting has one meaning and one set of checks everywhere.

use clap::error::{ContextKind, ErrorKind as ClapErrorKind};
use clap::{Args, Command, FromArgMatches};
use halfpass::{
    AuditOptions, Checkpoint, Error, ErrorKind, Pipeline, Program, Result, SessionOptions, World,
};

use super::audit::AuditFlags;
use super::flags::{AmpFlags, DeviceFlags, ParallelFlags, PipelineFlags, TargetFlag};

/// Flags of the `halfpass` command, such as `--dtype=bf16`, read as the library's options. Errors name them as flags.
///
/// ```
/// let flags = halfpass::Flags::new(["--dtype=bf16", "--optimizer=adamw"]);
/// assert!(flags.pipeline(&halfpass::Program::default())?.minimize.is_some());
/// # Ok::<(), halfpass::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Flags(Vec<String>);

#[derive(Args)]
struct RewriteFlags {
    #[command(flatten)]
    pipeline: PipelineFlags,
    #[command(flatten)]
    amp: AmpFlags,
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    parallel: ParallelFlags,
}

impl Flags {
    /// One argument each.
    pub fn new(arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(arguments.into_iter().map(Into::into).collect())
    }

    /// What `rewrite` would do to `program`. `--target` sets the rewrite's target and [`Pipeline::source_target`].
    ///
    /// # Errors
    /// If a flag is unknown, has a bad value, or would do nothing.
    pub fn pipeline(&self, program: &Program) -> Result<Pipeline> {
        let flags: RewriteFlags = self.parse()?;
        let (mut pipeline, mut amp) = (flags.pipeline.pipeline()?, flags.amp.amp()?);
        flags.amp.tuning.check_against(program.trains() || pipeline.minimize.is_some())?;
        amp.target = flags.target.target.unwrap_or_default();
        (pipeline.amp, pipeline.source_target) = (Some(amp), flags.target.target);
        pipeline.data_parallel = flags.parallel.pass_to_write(program, &pipeline)?;
        Ok(pipeline)
    }

    /// Where and how `run` would run. Without `--seed`, a `resumed` run takes that of its checkpoint.
    ///
    /// # Errors
    /// As [`Self::pipeline`].
    pub fn session(&self, resumed: Option<&Checkpoint>) -> Result<SessionOptions> {
        self.parse().map(|flags: DeviceFlags| flags.options(World::default(), resumed))
    }

    /// How `audit` would measure `program`.
    ///
    /// # Errors
    /// As [`Self::pipeline`], and if a file that a flag names cannot be read.
    pub fn audit(&self, program: &Program) -> Result<AuditOptions> {
        let flags: AuditFlags = self.parse()?;
        flags.options(flags.check()?, program)
    }

    fn parse<T: Args + FromArgMatches>(&self) -> Result<T> {
        let command = T::augment_args(Command::new("halfpass")).no_binary_name(true).disable_help_flag(true);
        let matches = command.try_get_matches_from(&self.0).map_err(one_line)?;
        T::from_arg_matches(&matches).map_err(one_line)
    }
}

/// Without the usage, which is the command's.
fn one_line(error: clap::Error) -> Error {
    let text = error.to_string();
    let first = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let near =
        error.get(ContextKind::SuggestedArg).filter(|_| error.kind() == ClapErrorKind::UnknownArgument);
    let hint = near.map_or_else(String::new, |flag| format!("; did you mean '{flag}'?"));
    Error::new(ErrorKind::Setting, Vec::from_iter(first.split_whitespace()).join(" ") + &hint)
}
