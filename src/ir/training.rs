//! The record of what a program's variables mean in training.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{DType, Program, VarKind};

/// The variables that have a meaning in training. The pass that makes one writes it down here.
// This is also the `training` object of native JSON, so a new field must be left out when it has its default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "training"))]
#[serde(default, deny_unknown_fields, expecting = "an object that names the training variables")]
pub(crate) struct Training {
    pub reduction: Reduction,
    /// The constant that the backward pass starts from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learning_rate: Option<String>,
    /// The global norm of the gradients before clipping. It may be declared inside the update's block.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grad_norm: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accumulation: Option<Accumulation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewritten: Option<Rewritten>,
    /// The persistable that the seed is multiplied by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<String>,
    /// The counts of good and bad steps that move a dynamic scale.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scale_counters: Vec<String>,
    /// A bool that is true on a skipped step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_infinite: Option<String>,
    /// What the overflow check reads, each with the name that the gradient had before it was widened.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gradients: Vec<(String, String)>,
    /// Each half parameter with its persistable fp32 master.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub masters: Vec<(String, String)>,
    /// Each half parameter with the state that keeps what its roundings have lost.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub compensations: Vec<(String, String)>,
    /// Present if the ranks sum their gradients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_parallel: Option<Ranks>,
}

/// How the loss combines its samples, and so how the losses of batches or ranks combine.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "reduction"))]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reduction {
    #[default]
    Mean,
    /// The mean over the labels that are not ignored.
    MeanOfCounted,
    Sum,
    /// These variables are sums over the samples, and the loss adds a mean or a weight penalty to them.
    Mixed(Vec<String>),
}

/// The state of a program that updates only every few steps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "accumulation"))]
#[serde(deny_unknown_fields)]
pub(crate) struct Accumulation {
    /// The persistables that each step adds its gradients to.
    pub sums: Vec<String>,
    /// The condition of the block that updates, and clears the sums.
    pub due: String,
    /// Each rank keeps its own sums until then.
    pub per_rank: bool,
}

/// What a mixed-precision rewrite made of the program.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "rewritten"))]
#[serde(deny_unknown_fields)]
pub(crate) struct Rewritten {
    #[serde(serialize_with = "write_dtype", deserialize_with = "read_dtype")]
    pub dtype: DType,
    /// The update too: it unscales or checks the gradients, or works on masters.
    pub update: bool,
}

/// The variables that weight a rank's gradients.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "ranks"))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Ranks {
    /// The constant 1 / world size, which a run on another number of ranks changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<String>,
    /// This rank's total of what the gradients are averaged by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<String>,
}

/// A record, tied to the ops that it describes. Anyone may edit those, in a file or through the public fields.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Record {
    pub training: Training,
    pub checksum: String,
    /// It was already out of date in the file that it came from, which is worth a warning.
    pub edited_in_file: bool,
}

impl Program {
    /// The record, unless it or the program has been edited since a pass wrote it.
    pub(crate) fn recorded(&self) -> Option<&Record> {
        self.record.as_deref().filter(|record| record.checksum == self.checksum(&record.training))
    }

    /// Stores the record of the program as it is now. A pass does this last.
    pub(crate) fn set_record(&mut self, training: Training) {
        let checksum = self.checksum(&training);
        self.record = Some(Box::new(Record { training, checksum, edited_in_file: false }));
    }

    /// Covers the record and how main is wired. Attributes, shapes, labels and startup may change freely.
    fn checksum(&self, training: &Training) -> String {
        let mut text = serde_json::to_vec(training).unwrap_or_default();
        let mut add = |word: &str| {
            text.extend_from_slice(word.as_bytes());
            text.push(0);
        };
        add(self.loss.as_deref().unwrap_or_default());
        for var in self.main.vars().filter(|var| var.kind != VarKind::Temp) {
            [var.name.as_str(), var.kind.name(), var.dtype().map_or("", DType::name)]
                .into_iter()
                .for_each(&mut add);
        }
        for op in self.main.nested_ops() {
            [op.kind.as_str(), op.role.name()].into_iter().for_each(&mut add);
            for slots in [&op.inputs, &op.outputs] {
                // A formatter may sort the keys of a file.
                let mut entries = Vec::from_iter(slots.entries());
                entries.sort_by_key(|(slot, _)| *slot);
                entries.into_iter().flat_map(|(slot, name)| [slot, name]).for_each(&mut add);
            }
            op.blocks.iter().for_each(|block| add(&block.ops.len().to_string()));
        }
        format!("{:08x}", crc32fast::hash(&text))
    }
}

impl Training {
    pub fn update_is_rewritten(&self) -> bool {
        self.rewritten.is_some_and(|rewritten| rewritten.update)
    }

    /// The sums in which each rank accumulates its own gradients until an update is due.
    #[cfg(feature = "run")]
    pub fn per_rank_sums(&self) -> &[String] {
        self.accumulation.as_ref().filter(|it| it.per_rank).map_or(&[], |it| &it.sums)
    }

    #[cfg(feature = "run")]
    pub fn rank_count(&self) -> Option<&String> {
        self.data_parallel.as_ref()?.count.as_ref()
    }
}

impl Reduction {
    /// Whether the loss grows with the number of samples.
    pub fn has_sum(&self) -> bool {
        matches!(self, Self::Sum | Self::Mixed(_))
    }
}

fn write_dtype<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(dtype.name())
}

fn read_dtype<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}
