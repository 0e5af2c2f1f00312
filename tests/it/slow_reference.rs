//! Evaluates a random model in f64 with plain loops, and compares the library's loss and gradients with that.
//! It works from the model's description, so it shares nothing with the builder, the ops or the kernels.

use std::collections::BTreeMap;

use halfpass::{Session, Tensor, append_backward};

use crate::backward::on_cpu;
use crate::random_programs::{Head, Layer, Model, RandomProgram, Rng, Stem, generate};

#[test]
fn fp32_losses_and_gradients_match_on_random_programs() {
    for seed in 0..120 {
        let RandomProgram { mut program, batch, model } = generate(seed);
        let mut rng = Rng::new(!seed);
        // Norms start at 1 and 0, which would hide a wrong use of them.
        let shape =
            |var: &halfpass::Var| Vec::from_iter(var.ty.as_ref().unwrap().shape.iter().map(|&n| n as usize));
        program.weights = program.params().map(|var| (var.name.clone(), rng.reals(&shape(var)))).collect();
        let pairs = append_backward(&mut program, "loss").unwrap();
        let options = on_cpu(pairs.iter().map(|pair| pair.grad.as_str()));
        let report = Session::new(&program, options).unwrap().step(&batch).unwrap();

        let as_f64 = |(name, tensor): (&String, &Tensor)| (name.clone(), tensor.to_f64());
        let mut reference =
            Reference { model: &model, values: program.weights.iter().chain(&batch).map(as_f64).collect() };
        let (loss, expected) = (report.loss.unwrap(), reference.loss());
        assert!(
            (loss - expected).abs() <= 2e-5 * expected.max(0.1),
            "seed {seed}: {loss} != {expected}\n{model:?}"
        );

        let mut errors = Vec::new();
        let mut largest = 1e-2f64;
        for (name, weight) in &program.weights {
            let position = pairs.iter().position(|pair| pair.param == *name);
            let ours = position.map_or(vec![0.0; weight.to_f64().len()], |at| report.fetched[at].1.to_f64());
            for (index, ours) in ours.into_iter().enumerate() {
                let slope = reference.slope(name, index);
                largest = largest.max(slope.abs());
                errors.push(((ours - slope).abs(), name, index));
            }
        }
        for (error, name, index) in errors {
            assert!(
                error <= 1e-4 * largest,
                "seed {seed}: {name}[{index}] is {error} off, of {largest}\n{model:?}"
            );
        }
    }
}

/// One vector of features for each position of each row of the batch.
type Features = Vec<Vec<f64>>;

struct Reference<'a> {
    model: &'a Model,
    /// Weights and data, flat.
    values: BTreeMap<String, Vec<f64>>,
}

impl Reference<'_> {
    fn slope(&mut self, name: &str, index: usize) -> f64 {
        const STEP: f64 = 1e-7;
        let centre = self.values[name][index];
        let [above, below, _] = [centre + STEP, centre - STEP, centre].map(|value| {
            self.values.get_mut(name).unwrap()[index] = value;
            if value == centre { 0.0 } else { self.loss() }
        });
        (above - below) / (2.0 * STEP)
    }

    fn loss(&self) -> f64 {
        let mut nodes = vec![self.stem()];
        for (index, layer) in self.model.layers.iter().enumerate() {
            nodes.push(self.layer(&format!("layer{index}"), *layer, &nodes));
        }
        let (prediction, label) = (self.linear("head", &nodes[nodes.len() - 1]), &self.values["label"]);
        let terms: Vec<f64> = match self.model.head {
            Head::Mse => {
                prediction.concat().iter().zip(label).map(|(ours, target)| (ours - target).powi(2)).collect()
            }
            Head::CrossEntropy { ignore_index } => {
                let kept =
                    prediction.iter().zip(label).filter(|(_, class)| Some(**class as i64) != ignore_index);
                kept.map(|(logits, class)| -softmax(logits)[*class as usize].ln()).collect()
            }
        };
        if terms.is_empty() { 0.0 } else { mean(&terms) }
    }

    fn weight_and_bias(&self, name: &str) -> (&[f64], &[f64]) {
        (&self.values[&format!("{name}.weight")], &self.values[&format!("{name}.bias")])
    }

    fn linear(&self, name: &str, x: &Features) -> Features {
        let (weight, bias) = self.weight_and_bias(name);
        let output = |row: &[f64], column: usize| {
            bias[column]
                + row.iter().enumerate().map(|(i, x)| x * weight[i * bias.len() + column]).sum::<f64>()
        };
        x.iter().map(|row| (0..bias.len()).map(|column| output(row, column)).collect()).collect()
    }

    fn stem(&self) -> Features {
        let (x, weight, width) = (&self.values["x"], &self.values["stem.weight"], self.model.width);
        match self.model.stem {
            Stem::Dense { inputs, .. } => self.linear("stem", &x.chunks(inputs).map(Vec::from).collect()),
            Stem::Embedding { padding, .. } => {
                let row = |id: usize| {
                    if Some(id) == padding {
                        vec![0.0; width]
                    } else {
                        weight[id * width..][..width].to_vec()
                    }
                };
                x.iter().map(|&id| row(id as usize)).collect()
            }
            Stem::Image { channels, side, stride, batch_norm, max_pool } => {
                let plane = |channel: usize| {
                    let filter = &weight[channel * channels * 9..][..channels * 9];
                    let images = x.chunks(channels * side * side);
                    let plane: Vec<f64> =
                        images.flat_map(|image| convolve(image, filter, side, stride)).collect();
                    let shifted: Vec<f64> = if batch_norm {
                        let (scale, bias) = self.weight_and_bias("stem_norm");
                        standardise(&plane).iter().map(|x| x * scale[channel] + bias[channel]).collect()
                    } else {
                        plane.iter().map(|x| x + self.values["stem.bias"][channel]).collect()
                    };
                    pool(&shifted, side.div_ceil(stride), max_pool)
                };
                let planes: Vec<Vec<f64>> = (0..width).map(plane).collect();
                (0..planes[0].len()).map(|pixel| planes.iter().map(|plane| plane[pixel]).collect()).collect()
            }
        }
    }

    fn layer(&self, name: &str, layer: Layer, nodes: &[Features]) -> Features {
        let pairwise = |x: usize, y: usize, combine: fn(f64, f64) -> f64| {
            nodes[x].iter().zip(&nodes[y]).map(|(x, y)| zip(x, y, combine)).collect()
        };
        match layer {
            Layer::Linear { x, weights } => self.linear(&format!("linear{weights}"), &nodes[x]),
            Layer::Unary("softmax", x) => nodes[x].iter().map(|row| softmax(row)).collect(),
            Layer::Unary(kind, x) => {
                nodes[x].iter().map(|row| row.iter().map(|&x| activate(kind, x)).collect()).collect()
            }
            Layer::Add(x, y) => pairwise(x, y, |x, y| x + y),
            Layer::Sub(x, y) => pairwise(x, y, |x, y| x - y * 0.5),
            Layer::Mul(x, y) => pairwise(x, y, |x, y| x * y.tanh()),
            Layer::Ratio(x, y) => pairwise(x, y, |x, y| x / (y * y + 1.0)),
            Layer::Gain(x) => {
                let gain = &self.values[&format!("{name}.weight")];
                nodes[x].iter().map(|row| zip(row, gain, |x, gain| x * gain)).collect()
            }
            Layer::Norm(x) => {
                let (scale, bias) = self.weight_and_bias(name);
                let scaled = nodes[x].iter().map(|row| zip(&standardise(row), scale, |x, scale| x * scale));
                scaled.map(|row| zip(&row, bias, |x, bias| x + bias)).collect()
            }
            Layer::Attention { x, heads, causal } => self.attention(name, &nodes[x], heads, causal),
        }
    }

    fn attention(&self, name: &str, x: &Features, heads: usize, causal: bool) -> Features {
        let [query, key, value] =
            ["query", "key", "value"].map(|part| self.linear(&format!("{name}.{part}"), x));
        let (length, size) = (x.len() / self.model.rows, self.model.width / heads);
        let mut mixed = vec![vec![0.0; self.model.width]; x.len()];
        for (position, mixed) in mixed.iter_mut().enumerate() {
            let first = position / length * length;
            let seen = first..if causal { position + 1 } else { first + length };
            for head in (0..heads).map(|head| head * size..(head + 1) * size) {
                let dot =
                    |other: usize| head.clone().map(|i| query[position][i] * key[other][i]).sum::<f64>();
                let scores: Vec<f64> = seen.clone().map(|other| dot(other) / (size as f64).sqrt()).collect();
                for (other, share) in seen.clone().zip(softmax(&scores)) {
                    head.clone().for_each(|i| mixed[i] += share * value[other][i]);
                }
            }
        }
        self.linear(&format!("{name}.out"), &mixed)
    }
}

/// One output channel of one image, for a 3 x 3 filter with padding 1.
fn convolve(image: &[f64], filter: &[f64], side: usize, stride: usize) -> Vec<f64> {
    let mut plane = Vec::new();
    for top in (0..side).step_by(stride) {
        for left in (0..side).step_by(stride) {
            let mut total = 0.0;
            for (cell, weight) in filter.iter().enumerate() {
                let (channel, row, column) = (cell / 9, top + cell / 3 % 3, left + cell % 3);
                if (1..=side).contains(&row) && (1..=side).contains(&column) {
                    total += weight * image[(channel * side + row - 1) * side + column - 1];
                }
            }
            plane.push(total);
        }
    }
    plane
}

/// 2 x 2 windows, with stride 1, over each square in `planes`.
fn pool(planes: &[f64], side: usize, max: bool) -> Vec<f64> {
    let mut pooled = Vec::new();
    for plane in planes.chunks(side * side) {
        for corner in (0..side * (side - 1)).filter(|corner| corner % side != side - 1) {
            let window = [0, 1, side, side + 1].map(|offset| plane[corner + offset]);
            pooled.push(if max { window.into_iter().fold(f64::MIN, f64::max) } else { mean(&window) });
        }
    }
    pooled
}

fn activate(kind: &str, x: f64) -> f64 {
    match kind {
        "relu" => x.max(0.0),
        "gelu" => x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0,
        "tanh" => x.tanh(),
        "sigmoid" => 1.0 / (1.0 + (-x).exp()),
        "silu" => x / (1.0 + (-x).exp()),
        "sin" => x.sin(),
        _ => panic!("no reference for {kind}"),
    }
}

fn zip(x: &[f64], y: &[f64], combine: fn(f64, f64) -> f64) -> Vec<f64> {
    x.iter().zip(y).map(|(&x, &y)| combine(x, y)).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn standardise(values: &[f64]) -> Vec<f64> {
    let centre = mean(values);
    let variance = mean(&Vec::from_iter(values.iter().map(|x| (x - centre).powi(2))));
    values.iter().map(|x| (x - centre) / (variance + 1e-5).sqrt()).collect()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}
