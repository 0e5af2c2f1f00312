//! Data that comes in several files, each with sizes of its own. A batch never spans two.

use super::data::{Batch, Dataset, shuffled};
use crate::error::{Error, Result};
use crate::kernel::scalar::derive_key;
use crate::setting::setting;

/// At least one data set. All have the same batch size.
#[derive(Debug, Clone)]
pub(crate) struct Shards(pub Vec<Dataset>);

/// The order of one epoch of shuffled training.
pub(crate) struct Order {
    pub epoch: u64,
    batches: Vec<usize>,
    /// For each shard.
    rows: Vec<Vec<usize>>,
}

impl Shards {
    pub fn first(&self) -> &Dataset {
        &self.0[0]
    }

    pub fn rows(&self) -> usize {
        self.0.iter().map(|data| data.rows).sum()
    }

    /// The number of batches that hold each row once; the last of each shard may be smaller.
    pub fn batch_count(&self) -> usize {
        self.0.iter().map(Dataset::batch_count).sum()
    }

    pub fn full_batches(&self) -> usize {
        self.0.iter().map(full_batches).sum()
    }

    /// Training leaves out what does not fill a batch, and must not leave out a whole file.
    pub fn check_each_fills_a_batch(&self) -> Result<()> {
        let Some(Dataset { source, rows, batch_size, .. }) =
            self.0.iter().find(|data| full_batches(data) == 0)
        else {
            return Ok(());
        };
        Err(Error::data(format!(
            "{source}: its {rows} rows do not fill one batch of {batch_size}; lower {}",
            setting("batch_size")
        )))
    }

    /// One of those that [`Self::batch_count`] counts.
    pub fn batch(&self, index: usize) -> Result<Batch> {
        let (shard, index) = self.locate(index, Dataset::batch_count);
        let (data, start) = (&self.0[shard], index * self.0[shard].batch_size);
        data.batch((start..data.rows.min(start.saturating_add(data.batch_size))).collect())
    }

    /// The shard and the rows of one of the full batches.
    pub fn full_batch(&self, index: usize, order: Option<&Order>) -> (&Dataset, Vec<usize>) {
        let (shard, index) =
            self.locate(order.and_then(|it| it.batches.get(index)).map_or(index, |&it| it), full_batches);
        let data = &self.0[shard];
        let span = index * data.batch_size..(index + 1) * data.batch_size;
        (data, order.map_or_else(|| span.clone().collect(), |order| order.rows[shard][span.clone()].to_vec()))
    }

    pub fn shuffle(&self, seed: u64, epoch: u64) -> Order {
        // The first shard has the order that it would have alone.
        let own_seed = |shard: usize| if shard == 0 { seed } else { derive_key(seed, shard as u64) };
        let rows = self.0.iter().enumerate().map(|(shard, data)| data.shuffled_rows(own_seed(shard), epoch));
        let batches = match self.0.len() {
            1 => Vec::new(),
            count => shuffled(self.full_batches(), own_seed(count), epoch),
        };
        Order { epoch, batches, rows: rows.collect() }
    }

    /// The shard that has this batch, and the batch's place in it.
    fn locate(&self, mut index: usize, count: fn(&Dataset) -> usize) -> (usize, usize) {
        let mut shard = 0;
        while shard + 1 < self.0.len() && index >= count(&self.0[shard]) {
            index -= count(&self.0[shard]);
            shard += 1;
        }
        (shard, index)
    }
}

fn full_batches(data: &Dataset) -> usize {
    data.rows / data.batch_size
}
