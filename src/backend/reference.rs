//! A slow, obvious device. Tests and the self-test hold the real ones against it.

use std::time::{Duration, Instant};

use half::{bf16, f16};

use super::{Address, Device, ExecutableId, RegionId};
use crate::error::Result;
use crate::ir::{DType, non_float};
use crate::kernel::scalar::random;
use crate::kernel::{
    Affine, BufferId, Collective, Conv, ConvTarget, Dispatch, Fp8Matmul, Kernel, Loop, Matmul, Node, Pool,
    PoolKind, Scalar, ScatterAdd, Ty, View,
};

#[derive(Default)]
pub(crate) struct Reference {
    regions: Vec<Vec<u8>>,
    executables: Vec<(Vec<Dispatch>, Vec<Address>)>,
}

impl Device for Reference {
    fn name(&self) -> &'static str {
        "reference"
    }

    fn free_bytes(&self) -> Option<u64> {
        None
    }

    fn alloc(&mut self, bytes: usize) -> Result<RegionId> {
        // All ones is a NaN in every floating type, so a read before a write shows.
        self.regions.push(vec![0xff; bytes]);
        Ok(RegionId(self.regions.len() - 1))
    }

    fn free(&mut self, region: RegionId) {
        self.regions[region.0] = Vec::new();
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.regions[to.region.0][to.offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, reads: &mut [(Address, &mut [u8])]) -> Result<()> {
        for (from, bytes) in reads {
            bytes.copy_from_slice(&self.regions[from.region.0][from.offset..][..bytes.len()]);
        }
        Ok(())
    }

    fn load(&mut self, dispatches: &[Dispatch], buffers: &[Address]) -> Result<ExecutableId> {
        self.executables.push((dispatches.to_vec(), buffers.to_vec()));
        Ok(ExecutableId(self.executables.len() - 1))
    }

    fn unload(&mut self, executable: ExecutableId) {
        self.executables[executable.0] = Default::default();
    }

    fn run(&mut self, executable: ExecutableId) -> Result<()> {
        self.profile(executable).map(drop)
    }

    fn profile(&mut self, executable: ExecutableId) -> Result<Vec<Duration>> {
        let (dispatches, buffers) = &self.executables[executable.0];
        let mut memory = Memory { regions: &mut self.regions, buffers };
        let timed = dispatches.iter().map(|dispatch| {
            let start = Instant::now();
            memory.run(dispatch);
            start.elapsed()
        });
        Ok(timed.collect())
    }
}

struct Memory<'a> {
    regions: &'a mut [Vec<u8>],
    buffers: &'a [Address],
}

impl Memory<'_> {
    fn run(&mut self, dispatch: &Dispatch) {
        if dispatch.guard.is_some_and(|guard| !self.get(guard, DType::Bool, 0).is_true()) {
            return;
        }
        self.run_kernel(&dispatch.kernel);
    }

    fn run_kernel(&mut self, kernel: &Kernel) {
        let sums = match kernel {
            Kernel::Loop(_) | Kernel::Group(_) => Vec::new(),
            Kernel::Matmul(matmul) => self.matmul(matmul),
            // Only samples have one, and they give its inner tensors memory.
            Kernel::Attention(attention) => {
                attention.before.iter().for_each(|matmul| self.run_kernel(&Kernel::Matmul(matmul.clone())));
                self.run_loop(&attention.body);
                attention.after.iter().for_each(|matmul| self.run_kernel(&Kernel::Matmul(matmul.clone())));
                Vec::new()
            }
            Kernel::Fp8Matmul(matmul) => self.fp8_matmul(matmul),
            Kernel::Conv(conv) => self.conv(conv),
            Kernel::Pool(pool) => self.pool(pool),
            Kernel::ScatterAdd(scatter) => self.scatter_add(scatter),
            Kernel::Collective(Collective { input, out, .. }) => {
                for index in 0..out.len() {
                    let value = self.get(input.buffer, input.dtype, input.offset + index);
                    self.set(out.buffer, out.dtype, out.offset + index, value);
                }
                Vec::new()
            }
        };
        if let Some(out) = kernel.operands().1 {
            for (index, sum) in sums.into_iter().enumerate() {
                self.set(
                    out.buffer,
                    out.dtype,
                    out.offset + index,
                    Scalar::F64(sum).convert(Ty::of(out.dtype)),
                );
            }
        }
        kernel.loops().iter().for_each(|body| self.run_loop(body));
    }

    fn run_loop(&mut self, body: &Loop) {
        let along = |reduced: bool| -> Vec<usize> {
            body.shape
                .iter()
                .zip(&body.reduced)
                .map(|(&size, &is)| if is == reduced { size } else { 1 })
                .collect()
        };
        let mut writes = Vec::new();
        for start in points(&along(false)) {
            let shifted = |point: Vec<usize>| point.iter().zip(&start).map(|(a, b)| a + b).collect();
            let row: Vec<Vec<usize>> = points(&along(true)).map(shifted).collect();
            let mut values: Vec<Vec<Scalar>> = Vec::new();
            for node in &body.nodes {
                values.push(if let Node::Reduce(op, operand) = *node {
                    // Sums are wide, so that the reference is the more accurate side of a comparison.
                    let ty = values[operand][0].ty();
                    let wide = if ty == Ty::F32 { Ty::F64 } else { ty };
                    let terms = values[operand].iter().map(|term| term.convert(wide));
                    let total = terms.fold(op.identity(wide), |total, term| total.binary(op.binary(), term));
                    vec![total.convert(ty); row.len()]
                } else {
                    row.iter()
                        .enumerate()
                        .map(|(i, point)| self.evaluate(node, point, |id| values[id][i]))
                        .collect()
                });
            }
            for store in &body.stores {
                let places = row.iter().map(|point| locate(&store.to.at, point));
                writes.extend(
                    places.zip(&values[store.value]).map(|(index, value)| (&store.to, index, *value)),
                );
            }
        }
        for (to, index, value) in writes {
            self.set(to.buffer, to.dtype, index, value);
        }
    }

    fn evaluate(&self, node: &Node, point: &[usize], value: impl Fn(usize) -> Scalar) -> Scalar {
        let at = node.affine().map_or(0, |affine| locate(affine, point));
        match *node {
            Node::Const(constant) => constant,
            Node::Load(ref from) => self.get(from.buffer, from.dtype, at),
            Node::Lookup { ref from, index, stride, count } => {
                let index = value(index).to_int().clamp(0, count as i64 - 1) as usize;
                self.get(from.buffer, from.dtype, at + index * stride)
            }
            Node::Position(_) => Scalar::Int(at as i64),
            Node::Random { key, stream, .. } => Scalar::F32(random(value(key).to_int(), stream, at as u64)),
            Node::Unary(op, a) => value(a).unary(op),
            Node::Binary(op, a, b) => value(a).binary(op, value(b)),
            Node::Select(condition, yes, no) => value(if value(condition).is_true() { yes } else { no }),
            Node::Convert(ty, a) => value(a).convert(ty),
            Node::Round(dtype, a) => value(a).round(dtype),
            Node::Reduce(_, a) => value(a),
        }
    }

    fn matmul(&self, Matmul { a, b, out, .. }: &Matmul) -> Vec<f64> {
        let (left, right) = (self.values(a), self.values(b));
        let [m, k, n] = [a.shape[1], a.shape[2], b.shape[2]];
        let dot = |batch, i, j| {
            (0..k).map(|p| left[(batch * m + i) * k + p] * right[(batch * k + p) * n + j]).sum()
        };
        points(&out.shape).map(|point| dot(point[0], point[1], point[2])).collect()
    }

    fn fp8_matmul(&self, Fp8Matmul { codes, formats, scales, out }: &Fp8Matmul) -> Vec<f64> {
        let decoded = |side: usize| {
            self.values(&codes[side]).into_iter().map(move |code| formats[side].decode(code as u8))
        };
        let ([a, b], k) =
            ([0, 1].map(|side| Vec::from_iter(decoded(side).map(f64::from))), codes[0].shape[2]);
        let scale: f64 = scales.iter().flat_map(|scale| self.values(scale)).product();
        let dot = |i: usize, j: usize| (0..k).map(|p| a[i * k + p] * b[j * k + p]).sum::<f64>();
        points(&out.shape).map(|point| dot(point[1], point[2]) * scale).collect()
    }

    fn conv(&self, conv: &Conv) -> Vec<f64> {
        let (x_shape, filter_shape, y_shape) = (&conv.x.shape, &conv.filter.shape, &conv.y.shape);
        let [mut x, mut filter, mut y] = [&conv.x, &conv.filter, &conv.y].map(|view| self.values(view));
        let (target, first, second) = match conv.target {
            ConvTarget::Output => (&mut y, &x, &filter),
            ConvTarget::Input => (&mut x, &y, &filter),
            ConvTarget::Filter => (&mut filter, &x, &y),
        };
        target.fill(0.0);
        let taps: Vec<Vec<usize>> = points(&filter_shape[1..]).collect();
        for (at_y, out) in points(y_shape).enumerate() {
            let first_channel = out[3] / (y_shape[3] / conv.groups) * filter_shape[1];
            for (tap_index, tap) in taps.iter().enumerate() {
                let cell = |axis: usize| {
                    let padded = out[axis + 1] * conv.stride[axis] + tap[axis + 1] * conv.dilation[axis];
                    padded.checked_sub(conv.padding[axis]).filter(|&cell| cell < x_shape[axis + 1])
                };
                let (Some(row), Some(column)) = (cell(0), cell(1)) else { continue };
                let at_x = flat(x_shape, &[out[0], row, column, first_channel + tap[0]]);
                let at_filter = out[3] * taps.len() + tap_index;
                match conv.target {
                    ConvTarget::Output => target[at_y] += first[at_x] * second[at_filter],
                    ConvTarget::Input => target[at_x] += first[at_y] * second[at_filter],
                    ConvTarget::Filter => target[at_filter] += first[at_x] * second[at_y],
                }
            }
        }
        std::mem::take(target)
    }

    fn pool(&self, pool: &Pool) -> Vec<f64> {
        let (x, y_grad) = (self.values(&pool.x), self.values(&pool.y));
        let (mut y, mut x_grad) = (Vec::new(), vec![0.0; x.len()]);
        for (at_y, out) in points(&pool.y.shape).enumerate() {
            let window =
                |axis: usize| pool.axes[axis - 1].window(out[axis], pool.x.shape[axis], pool.y.shape[axis]);
            let ((rows, height), (columns, width)) = (window(1), window(2));
            let cells = rows.flat_map(|row| columns.clone().map(move |column| (row, column)));
            let mut cells: Vec<usize> =
                cells.map(|(row, column)| flat(&pool.x.shape, &[out[0], row, column, out[3]])).collect();
            let divisor = match pool.kind {
                PoolKind::Max => {
                    let beats = |cell: usize, best: usize| {
                        !x[best].is_nan() && (x[cell] > x[best] || x[cell].is_nan())
                    };
                    let best = cells
                        .iter()
                        .copied()
                        .reduce(|best, cell| if beats(cell, best) { cell } else { best });
                    cells = Vec::from_iter(best);
                    1
                }
                PoolKind::Average { exclusive } => {
                    (if exclusive { cells.len() } else { height * width }).max(1)
                }
            } as f64;
            let nothing_to_choose = pool.kind == PoolKind::Max && cells.is_empty();
            let total: f64 = cells.iter().map(|&cell| x[cell]).sum();
            y.push(if nothing_to_choose { f32::MIN.into() } else { total / divisor });
            cells.iter().for_each(|&cell| x_grad[cell] += y_grad[at_y] / divisor);
        }
        if pool.x_grad.is_some() { x_grad } else { y }
    }

    fn scatter_add(&self, ScatterAdd { index, updates, out }: &ScatterAdd) -> Vec<f64> {
        let (rows, mut sums) = (self.values(index), vec![0.0; out.len()]);
        for (point, update) in points(&updates.shape).zip(self.values(updates)) {
            if (0.0..out.shape[1] as f64).contains(&rows[point[1]]) {
                sums[flat(&out.shape, &[point[0], rows[point[1]] as usize, point[2]])] += update;
            }
        }
        sums
    }

    fn values(&self, view: &View) -> Vec<f64> {
        let at = Affine { offset: view.offset, strides: view.strides.clone() };
        points(&view.shape)
            .map(|point| self.get(view.buffer, view.dtype, locate(&at, &point)).to_f64())
            .collect()
    }

    fn get(&self, buffer: BufferId, dtype: DType, index: usize) -> Scalar {
        let (Address { region, offset }, size) = (self.buffers[buffer.0], dtype.size());
        let mut bytes = [0; 8];
        bytes[..size].copy_from_slice(&self.regions[region.0][offset + index * size..][..size]);
        let bits = u64::from_le_bytes(bytes);
        match dtype {
            DType::Fp16 => Scalar::F32(f16::from_bits(bits as u16).to_f32()),
            DType::Bf16 => Scalar::F32(bf16::from_bits(bits as u16).to_f32()),
            DType::Fp32 => Scalar::F32(f32::from_bits(bits as u32)),
            DType::Fp64 => Scalar::F64(f64::from_bits(bits)),
            DType::Bool => Scalar::Bool(bits != 0),
            DType::Int32 | DType::Int64 | DType::Uint8 => Scalar::Int(bits as i64).round(dtype),
        }
    }

    fn set(&mut self, buffer: BufferId, dtype: DType, index: usize, value: Scalar) {
        let bits = match dtype {
            DType::Fp16 => f16::from_f32(value.to_f64() as f32).to_bits().into(),
            DType::Bf16 => bf16::from_f32(value.to_f64() as f32).to_bits().into(),
            DType::Fp32 | DType::Fp64 | non_float!() => value.bits(),
        };
        let (Address { region, offset }, size) = (self.buffers[buffer.0], dtype.size());
        self.regions[region.0][offset + index * size..][..size].copy_from_slice(&bits.to_le_bytes()[..size]);
    }
}

/// Every point of `shape`, in row-major order.
fn points(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let shape = shape.to_vec();
    (0..shape.iter().product()).map(move |mut index: usize| {
        let mut point = shape.clone();
        for size in point.iter_mut().rev() {
            (*size, index) = (index % *size, index / *size);
        }
        point
    })
}

fn locate(affine: &Affine, point: &[usize]) -> usize {
    affine.offset + point.iter().zip(&affine.strides).map(|(index, stride)| index * stride).sum::<usize>()
}

fn flat(shape: &[usize], point: &[usize]) -> usize {
    shape.iter().zip(point).fold(0, |index, (size, at)| index * size + at)
}
