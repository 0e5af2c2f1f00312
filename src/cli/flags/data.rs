//! The data to read.

use std::path::Path;

use clap::Args;
use halfpass::{Data, Result};

use super::{at_least_one, refuse};

#[derive(Debug, Args)]
#[command(next_help_heading = "Data")]
pub(in crate::cli) struct DataFlags {
    /// A .safetensors, .npz or .csv file with a tensor for each data variable; or NAME=FILE.npy. Repeat it for more
    /// tensors, or for more rows, which may have another length
    #[arg(long, value_name = "FILE")]
    pub data: Vec<String>,
    /// The column of a CSV file that holds the label
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<String>,
    /// Use one batch of random data, with ids and labels in range
    #[arg(long, conflicts_with = "data")]
    synthetic: bool,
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

    pub fn given(&self) -> [(&'static str, bool); 3] {
        [
            ("--data", !self.data.is_empty()),
            ("--synthetic", self.synthetic),
            ("--batch-size", self.batch_size.is_some()),
        ]
    }

    pub fn is_given(&self) -> bool {
        self.synthetic || !self.data.is_empty()
    }

    /// The data that `--data` or `--synthetic` asks for. A program without inputs needs neither.
    pub fn data(&self) -> Data<'static> {
        self.read(&self.data)
            .unwrap_or_else(|| self.batched(if self.synthetic { Data::synthetic() } else { Data::default() }))
    }

    /// Files that are given like `--data`, if there are any.
    pub fn read(&self, sources: &[String]) -> Option<Data<'static>> {
        let files = (!sources.is_empty()).then(|| Data::files(sources))?;
        Some(self.batched(self.label_column.iter().fold(files, Data::label_column)))
    }

    /// Every path that `--data` and `others` might name, since a `NAME=FILE` may also be a path with a `=`.
    pub fn files<'a>(&'a self, others: &'a [String]) -> Vec<&'a Path> {
        let readings =
            |source: &'a String| [source.as_str(), source.split_once('=').map_or(source, |it| it.1)];
        self.data.iter().chain(others).flat_map(readings).map(Path::new).collect()
    }

    fn batched(&self, data: Data<'static>) -> Data<'static> {
        self.batch_size.into_iter().fold(data, Data::batch_size)
    }
}
