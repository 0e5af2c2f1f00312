//! cuDNN's convolution and its two gradients, computed natively.

use crate::cudnn::{FLAW, Flaw};
use crate::float::Format;
use crate::gemm::decode;
use crate::memory::{self, Span};
use crate::status::Fault;

/// The names of the tensors, in the order of every array of three here.
pub const TENSORS: [&str; 3] = ["input", "filter", "output"];

#[derive(Clone)]
pub struct Geometry {
    /// Which tensor is written.
    pub target: usize,
    pub format: Format,
    /// Each is `[count, height, width, channels]`, and dense in that order.
    pub shapes: [[usize; 4]; 3],
    pub stride: [usize; 2],
    /// Above and to the left.
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

pub struct Convolution {
    pub geometry: Geometry,
    /// The address and the bytes of each tensor, then those of the workspace.
    pub extents: [(u64, usize); 4],
}

impl Geometry {
    pub fn len(&self, tensor: usize) -> usize {
        self.shapes[tensor].iter().product()
    }

    /// Those that go into one group, and those that come out.
    fn channels(&self) -> [usize; 2] {
        let [x, filter, y] = self.shapes;
        [filter[3], y[3] / (x[3] / filter[3])]
    }

    /// Adds every product to the target.
    fn accumulate(&self, [x, filter, y]: &mut [Vec<f64>; 3]) {
        let [[_, height, width, channels], [filters, tap_rows, tap_columns, _], [_, rows, columns, _]] =
            self.shapes;
        let [ins, outs] = self.channels();
        let under = |axis: usize, output: usize, tap: usize, size: usize| {
            let padded = output * self.stride[axis] + tap * self.dilation[axis];
            padded.checked_sub(self.padding[axis]).filter(|&cell| cell < size)
        };
        let add = |sums: &mut [f64], terms: &[f64], factor: f64| {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term * factor);
        };
        for (pixel, y) in y.chunks_mut(filters).enumerate() {
            for tap in 0..tap_rows * tap_columns {
                let row = under(0, pixel / columns % rows, tap / tap_columns, height);
                let column = under(1, pixel % columns, tap % tap_columns, width);
                let (Some(row), Some(column)) = (row, column) else { continue };
                let cell = (pixel / columns / rows * height + row) * width + column;
                for (out, y) in y.iter_mut().enumerate() {
                    let x = &mut x[cell * channels + out / outs * ins..][..ins];
                    let filter = &mut filter[(out * tap_rows * tap_columns + tap) * ins..][..ins];
                    match self.target {
                        0 => add(x, filter, *y),
                        1 => add(filter, x, *y),
                        _ => *y += x.iter().zip(filter).map(|(x, weight)| x * *weight).sum::<f64>(),
                    }
                }
            }
        }
    }
}

impl Convolution {
    /// Its members in the log.
    pub fn details(&self) -> String {
        let Geometry { target, format, shapes, .. } = self.geometry;
        let flops = 2 * self.geometry.len(2) * shapes[1][1..].iter().product::<usize>();
        let bytes: usize = self.extents[..3].iter().map(|&(_, bytes)| bytes).sum();
        format!(
            "\"target\":\"{}\",\"type\":\"{format:?}\",\"flops\":{flops},\"bytes\":{bytes},\"channels\":{:?}",
            TENSORS[target],
            self.geometry.channels()
        )
    }

    pub fn run(&self) -> Result<(), Fault> {
        let Geometry { target, format, shapes, .. } = self.geometry;
        let mut values: [Vec<f64>; 3] = Default::default();
        for (tensor, values) in values.iter_mut().enumerate() {
            let load = |bytes: &[u8]| bytes.chunks(format.bytes()).map(|it| decode(format, it)).collect();
            *values = if tensor == target {
                vec![0.0; self.geometry.len(tensor)]
            } else {
                self.span(tensor)?.read(load).map_err(|fault| fault.within(TENSORS[tensor]))?
            };
        }
        // Nothing that lay in the workspace survives.
        self.span(3)?.write(|bytes| bytes.fill(0xfe));
        self.geometry.accumulate(&mut values);

        let (mut sums, span) = (std::mem::take(&mut values[target]), self.span(target)?);
        let (len, size, channels) = (sums.len(), format.bytes(), shapes[target][3]);
        match *FLAW {
            Some(Flaw::WrongElement) => sums[len - 1] = 2.0 * sums[len - 1].abs() + 1.0,
            Some(Flaw::WrongLayout) => {
                sums = (0..len)
                    .map(|place| sums[place % (len / channels) * channels + place / (len / channels)])
                    .collect();
            }
            Some(Flaw::WritesNothing) => return Ok(()),
            _ => {}
        }
        let skipped = (*FLAW == Some(Flaw::SkipsElement)).then_some(len / 2);
        span.write(|bytes| {
            for (place, element) in
                bytes.chunks_mut(size).enumerate().filter(|&(place, _)| Some(place) != skipped)
            {
                element
                    .copy_from_slice(&format.nearest_bits((sums[place] as f32).into()).to_le_bytes()[..size]);
            }
        });
        Ok(())
    }

    fn span(&self, index: usize) -> Result<Span, Fault> {
        let (address, bytes) = self.extents[index];
        memory::find(address, bytes).map_err(|fault| fault.within(TENSORS.get(index).unwrap_or(&"workspace")))
    }
}
