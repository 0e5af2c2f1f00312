//! The data to read.

use clap::Args;

use super::{at_least_one, refuse};
use crate::error::{Error, Result};
use crate::ir::Program;
use crate::train::data::{Dataset, Input};

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Data")]
pub(in crate::cli) struct DataFlags {
    /// A .safetensors, .npz or .csv file with a tensor for each data variable; or NAME=FILE.npy, repeated
    #[arg(long, value_name = "FILE")]
    pub data: Vec<String>,
    /// The column of a CSV file that holds the label
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<String>,
    /// Use one batch of random data, with ids and labels in range
    #[arg(long, conflicts_with = "data")]
    pub synthetic: bool,
    /// Rows in a batch [default: what the program fixes, else 32]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>)]
    pub batch_size: Option<usize>,
}

impl DataFlags {
    /// `others` are further files that the command reads, as it reads `--data`.
    pub fn check(&self, others: &[String]) -> Result<()> {
        let has_files = !self.data.is_empty() || !others.is_empty();
        refuse(&[("--label-column", self.label_column.is_some() && !has_files)], "needs a CSV file to read")
    }

    pub fn with_batch_size(&self, batch_size: Option<usize>) -> Self {
        Self { batch_size, ..self.clone() }
    }

    pub fn is_given(&self) -> bool {
        self.synthetic || !self.data.is_empty()
    }

    /// The data that `--data` or `--synthetic` asks for. A program without inputs needs neither.
    pub fn dataset(&self, program: &Program, inputs: &[Input], seed: u64) -> Result<Dataset> {
        if !self.data.is_empty() {
            return self.read(&self.data, program, inputs, None);
        }
        if let Some(input) = inputs.first().filter(|_| !self.synthetic) {
            let name = &input.name;
            return Err(Error::setting(format!(
                "the program reads `{name}`; give --data FILE or --synthetic"
            )));
        }
        Dataset::synthetic(inputs, self.batch_size, seed)
    }

    /// Reads files given like `--data`, to be taken in batches of `--batch-size`.
    pub fn read(
        &self,
        sources: &[String],
        program: &Program,
        inputs: &[Input],
        like: Option<&Dataset>,
    ) -> Result<Dataset> {
        let data =
            Dataset::read(sources, self.label_column.as_deref(), program, inputs, self.batch_size, like)?;
        data.notes.iter().for_each(|note| eprintln!("note: {note}"));
        Ok(data)
    }
}
