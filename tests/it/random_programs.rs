//! Small random networks for property tests. [`generate`] is the whole interface; a seed decides everything.
//!
//! A network is a stem that gives `[batch, length, width]` features, a graph of layers that keep that shape,
//! and a head with a loss. It has no dropout, and often has shared weights, unused ones and values read twice.

use std::collections::BTreeMap;

use halfpass::{Builder, Conv2d, DType, Init, Op, Program, Tensor, Value};

/// A random fp32 forward pass with the output `prediction` and the loss `loss`.
pub struct RandomProgram {
    pub program: Program,
    /// A tensor for each data variable.
    pub batch: BTreeMap<String, Tensor>,
    /// What was built, for evaluating it without the library.
    pub model: Model,
}

pub fn generate(seed: u64) -> RandomProgram {
    let mut rng = Rng::new(seed);
    let model = Model::random(&mut rng);
    let mut batch = BTreeMap::new();
    let program = model.build(&mut rng, &mut batch).unwrap_or_else(|error| panic!("{model:?}: {error}"));
    RandomProgram { program, batch, model }
}

#[derive(Debug)]
pub struct Model {
    pub rows: usize,
    pub width: usize,
    pub stem: Stem,
    /// Layer `i` gives node `i + 1`; node 0 is the stem's result, and the head reads the last.
    pub layers: Vec<Layer>,
    pub outputs: usize,
    pub head: Head,
}

#[derive(Debug, Clone, Copy)]
pub enum Stem {
    Dense {
        length: usize,
        inputs: usize,
    },
    Embedding {
        length: usize,
        vocabulary: usize,
        padding: Option<usize>,
    },
    /// A 3 x 3 convolution with padding 1, then 2 x 2 pooling with stride 1. Each pixel becomes a position.
    Image {
        channels: usize,
        side: usize,
        stride: usize,
        batch_norm: bool,
        max_pool: bool,
    },
}

/// A `usize` is the node that the layer reads.
#[derive(Debug, Clone, Copy)]
pub enum Layer {
    /// Its parameters are `linear{weights}.*`, which other layers may share.
    Linear {
        x: usize,
        weights: usize,
    },
    /// The op of this type, from `X` to `Out`.
    Unary(&'static str, usize),
    Add(usize, usize),
    Sub(usize, usize),
    Mul(usize, usize),
    /// `x / (y * y + 1)`.
    Ratio(usize, usize),
    /// Multiplies by a parameter that broadcasts from the last axis.
    Gain(usize),
    Norm(usize),
    Attention {
        x: usize,
        heads: usize,
        causal: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub enum Head {
    Mse,
    CrossEntropy { ignore_index: Option<i64> },
}

impl Model {
    fn random(rng: &mut Rng) -> Self {
        let (rows, width, length) = (2 + rng.below(3), rng.pick(&[3, 4, 6]), 1 + rng.below(4));
        let stem = match rng.below(3) {
            0 => Stem::Dense { length, inputs: 1 + rng.below(5) },
            1 => Stem::Embedding { length, vocabulary: 7, padding: rng.pick(&[None, Some(0), Some(3)]) },
            _ => Stem::Image {
                channels: 1 + rng.below(2),
                side: 3 + rng.below(2),
                stride: 1 + rng.below(2),
                batch_norm: rng.below(2) == 0,
                max_pool: rng.below(2) == 0,
            },
        };
        let layers = (0..2 + rng.below(7)).map(|last| Layer::random(rng, last, width)).collect();
        let ignore_index = rng.pick(&[None, Some(1)]);
        let head = rng.pick(&[Head::Mse, Head::CrossEntropy { ignore_index }]);
        Self { rows, width, stem, layers, outputs: 2 + rng.below(4), head }
    }

    fn build(&self, rng: &mut Rng, batch: &mut BTreeMap<String, Tensor>) -> halfpass::Result<Program> {
        let net = Builder::new();
        let mut feed = |name: &str, tensor: Tensor| {
            let mut shape: Vec<i64> = tensor.shape().iter().map(|&size| size as i64).collect();
            shape[0] = -1;
            let value = net.data(name, tensor.dtype(), &shape);
            batch.insert(name.to_owned(), tensor);
            value
        };
        let (rows, width) = (self.rows, self.width);
        let mut nodes = vec![match self.stem {
            Stem::Dense { length, inputs } => {
                feed("x", rng.reals(&[rows, length, inputs])).linear("stem", width)
            }
            Stem::Embedding { length, vocabulary, padding } => {
                let table =
                    net.param("stem.weight", DType::Fp32, &[vocabulary, width], Init::Normal(0.0, 1.0));
                feed("x", rng.ids(&[rows, length], vocabulary)).embedding(table, padding)
            }
            Stem::Image { channels, side, stride, batch_norm, max_pool } => {
                let conv = Conv2d::new(width, 3).padding(1).stride(stride).bias(!batch_norm);
                let x = feed("x", rng.reals(&[rows, channels, side, side])).conv2d("stem", conv);
                let x = if batch_norm { x.batch_norm("stem_norm") } else { x };
                let x = if max_pool { x.max_pool2d(2, 1) } else { x.avg_pool2d(2, 1) };
                let pixels = (side.div_ceil(stride) as i64 - 1).pow(2);
                x.reshape(&[0, 0, pixels]).transpose(&[0, 2, 1])
            }
        }];
        for (index, layer) in self.layers.iter().enumerate() {
            nodes.push(layer.build(&net, &format!("layer{index}"), &nodes, width));
        }
        let prediction = nodes[self.layers.len()].linear("head", self.outputs).named("prediction");
        let length = prediction.ty().map_or(1, |ty| ty.shape[1] as usize);
        net.output(prediction);
        net.loss(match self.head {
            Head::Mse => prediction.mse(feed("label", rng.reals(&[rows, length, self.outputs]))),
            Head::CrossEntropy { ignore_index } => {
                prediction.cross_entropy(feed("label", rng.ids(&[rows, length], self.outputs)), ignore_index)
            }
        });
        net.finish()
    }
}

impl Layer {
    fn random(rng: &mut Rng, last: usize, width: usize) -> Self {
        let x = if rng.below(5) == 0 { rng.below(last + 1) } else { last };
        let y = rng.below(last + 1);
        match rng.below(12) {
            0..3 => Self::Linear { x, weights: rng.below(2) },
            3..5 => Self::Unary(rng.pick(&["relu", "gelu", "tanh", "sigmoid", "softmax", "silu", "sin"]), x),
            5 => Self::Add(x, y),
            6 => Self::Sub(x, y),
            7 => Self::Mul(x, y),
            8 => Self::Ratio(x, y),
            9 => Self::Gain(x),
            10 => Self::Norm(x),
            _ => Self::Attention { x, heads: rng.pick(&[1, width / 2]), causal: rng.below(2) == 0 },
        }
    }

    fn build<'a>(self, net: &'a Builder, name: &str, nodes: &[Value<'a>], width: usize) -> Value<'a> {
        match self {
            Self::Linear { x, weights } => nodes[x].linear(&format!("linear{weights}"), width),
            Self::Unary(kind, x) => nodes[x].apply(Op::new(kind)),
            Self::Add(x, y) => nodes[x] + nodes[y],
            Self::Sub(x, y) => nodes[x] - nodes[y] * 0.5,
            Self::Mul(x, y) => nodes[x] * nodes[y].tanh(),
            Self::Ratio(x, y) => nodes[x] / (nodes[y] * nodes[y] + 1.0),
            Self::Gain(x) => {
                net.param(&format!("{name}.weight"), DType::Fp32, &[width], Init::Uniform(0.5, 1.5))
                    * nodes[x]
            }
            Self::Norm(x) => nodes[x].layer_norm(name),
            Self::Attention { x, heads, causal: false } => nodes[x].attention(name, heads),
            Self::Attention { x, heads, causal: true } => nodes[x].causal_attention(name, heads),
        }
    }
}

/// SplitMix64, so that a seed means the same on every machine.
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// An fp32 tensor of values between -1 and 1.
    pub fn reals(&mut self, shape: &[usize]) -> Tensor {
        let real = |_| self.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0;
        let values: Vec<f32> = (0..shape.iter().product()).map(real).collect();
        Tensor::from_f32(shape, &values).unwrap()
    }

    /// An int64 tensor of values below `limit`.
    pub fn ids(&mut self, shape: &[usize], limit: usize) -> Tensor {
        let values: Vec<i64> = (0..shape.iter().product()).map(|_| self.below(limit) as i64).collect();
        Tensor::from_i64(shape, &values).unwrap()
    }
}

#[test]
fn every_seed_gives_a_valid_program_with_a_tensor_for_each_input() {
    for seed in 0..300 {
        let RandomProgram { program, batch, model } = generate(seed);
        assert_eq!(halfpass::verify(&program).unwrap(), [], "{model:?}");
        assert_eq!(program.loss.as_deref(), Some("loss"));
        assert!(program.data().all(|var| batch.contains_key(&var.name)));
    }
}
