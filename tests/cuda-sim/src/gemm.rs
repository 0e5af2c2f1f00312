//! cuBLAS's column-major `C = alpha * op(A) * op(B) + beta * C`, computed natively.

use std::ops::{Add, Mul};

use crate::float::Format;
use crate::memory::{self, Span};
use crate::status::{Fault, Status};

pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batches: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub alpha: Scalar,
    pub beta: Scalar,
    /// The addresses of further factors beside alpha.
    pub scales: Vec<u64>,
    /// The type of the sums, and of alpha and beta.
    pub compute: Format,
    /// Whether fp32 inputs keep only ten fraction bits.
    pub tf32: bool,
}

#[derive(Clone, Copy)]
pub enum Scalar {
    Host(f64),
    Device(u64),
}

#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    pub format: Format,
    /// The shape as stored, before any transpose.
    pub rows: usize,
    pub columns: usize,
    pub transposed: bool,
    pub leading: usize,
    pub batch_stride: i64,
}

trait Real: Copy + Default + Add<Output = Self> + Mul<Output = Self> + Into<f64> {
    fn narrow(value: f64) -> Self;
}

impl Real for f32 {
    fn narrow(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    fn narrow(value: f64) -> Self {
        value
    }
}

#[inline(always)]
pub fn decode(format: Format, bytes: &[u8]) -> f64 {
    format.decode(match *bytes {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => u64::from_le_bytes(bytes.try_into().expect("a float has 1, 2, 4 or 8 bytes")),
    })
}

impl Matrix {
    fn column_address(&self, batch: usize, column: usize) -> u64 {
        let elements =
            (batch as i64).wrapping_mul(self.batch_stride).wrapping_add((column * self.leading) as i64);
        self.address.wrapping_add_signed(elements.wrapping_mul(self.format.bytes() as i64))
    }

    /// The largest power of two, up to 16, that divides the address and every step and extent in bytes.
    fn alignment(&self, batches: usize) -> u64 {
        let stride = if batches > 1 { self.batch_stride as u64 } else { 0 };
        let elements = self.rows as u64 | self.leading as u64 | stride;
        1 << (self.address | elements.wrapping_mul(self.format.bytes() as u64) | 16).trailing_zeros()
    }

    /// The stored columns of one batch, without the padding between them.
    fn columns(&self, batch: usize) -> Result<impl Iterator<Item = Span>, Fault> {
        let (width, Self { rows, columns, leading, .. }) = (self.format.bytes(), *self);
        if !self.address.is_multiple_of(width as u64) {
            return Err(Fault::new(
                Status::Misaligned,
                format_args!("misaligned address {:#x}", self.address),
            ));
        }
        let whole = memory::find(self.column_address(batch, 0), ((columns - 1) * leading + rows) * width)?;
        Ok((0..columns).map(move |column| whole.part(column * leading * width, rows * width)))
    }

    /// `op` of one batch, column-major and with no padding.
    fn load<T: Real>(&self, batch: usize, tf32: bool) -> Result<Vec<T>, Fault> {
        let columns = self.columns(batch)?;
        let mut values = vec![T::default(); self.rows * self.columns];
        let (down, across) = if self.transposed { (self.columns, 1) } else { (1, self.rows) };
        let kept = if tf32 { u64::MAX << 42 } else { u64::MAX };
        for (column, span) in columns.enumerate() {
            span.read(|bytes| {
                for (row, element) in bytes.chunks_exact(self.format.bytes()).enumerate() {
                    let value = f64::from_bits(decode(self.format, element).to_bits() & kept);
                    values[row * down + column * across] = T::narrow(value);
                }
            })?;
        }
        Ok(values)
    }

    /// The start and end address of every column of every batch.
    fn extents(self, batches: usize) -> impl Iterator<Item = (u64, u64)> {
        let len = (self.rows * self.format.bytes()) as u64;
        let starts = (0..batches)
            .flat_map(move |batch| (0..self.columns).map(move |at| self.column_address(batch, at)));
        starts.map(move |start| (start, start.saturating_add(len)))
    }
}

impl Gemm {
    pub fn run(&self) -> Result<(), Fault> {
        let (mut alpha, beta) = (self.scalar(self.alpha)?, self.scalar(self.beta)?);
        for &scale in &self.scales {
            alpha *= self.scalar(Scalar::Device(scale))?;
        }
        self.check_bounds()?;
        self.check_overlap()?;
        (0..self.batches).try_for_each(|batch| match self.compute {
            Format::F64 => self.run_batch::<f64>(batch, alpha, beta),
            _ => self.run_batch::<f32>(batch, alpha, beta),
        })
    }

    /// Checks the first and the last batch of each matrix that is used.
    pub fn check_bounds(&self) -> Result<(), Fault> {
        let reads = self.k > 0 && !matches!(self.alpha, Scalar::Host(0.0));
        for (name, matrix) in &[("C", self.c), ("A", self.a), ("B", self.b)][..if reads { 3 } else { 1 }] {
            for batch in [0, self.batches - 1] {
                matrix.columns(batch).map(drop).map_err(|fault| fault.within(name))?;
            }
        }
        Ok(())
    }

    /// The members of this product's line in the log.
    pub fn details(&self) -> String {
        let Self { m, n, k, batches, a, b, c, .. } = *self;
        let (input, output, transposes) = (a.format, c.format, [a.transposed, b.transposed]);
        let (leading, strides) = ([a, b, c].map(|x| x.leading), [a, b, c].map(|x| x.batch_stride));
        let alignment = [a, b, c].iter().fold(16, |least, x| x.alignment(batches).min(least));
        let beta = match self.beta {
            Scalar::Host(beta) if beta.is_finite() => beta.to_string(),
            _ => "null".to_owned(),
        };
        format!(
            "\"m\":{m},\"n\":{n},\"k\":{k},\"batches\":{batches},\"input\":\"{input:?}\",\"output\":\"{output:?}\",\
             \"transposes\":{transposes:?},\"leading\":{leading:?},\"strides\":{strides:?},\
             \"beta\":{beta},\"alignment\":{alignment}"
        )
    }

    fn scalar(&self, scalar: Scalar) -> Result<f64, Fault> {
        match scalar {
            Scalar::Host(value) => Ok(value),
            Scalar::Device(address) => memory::find(address, self.compute.bytes())
                .and_then(|span| span.read(|bytes| decode(self.compute, bytes)))
                .map_err(|fault| fault.within("alpha or beta")),
        }
    }

    /// Compares column by column, because matrices may interleave without touching.
    fn check_overlap(&self) -> Result<(), Fault> {
        let mut output: Vec<_> = self.c.extents(self.batches).collect();
        output.sort_unstable();
        if output.windows(2).any(|pair| pair[0].1 > pair[1].0) {
            return Err(Fault::undefined("the batches of C overlap"));
        }
        let hits_output = |(start, end)| {
            start < end
                && output
                    .get(output.partition_point(|column| column.1 <= start))
                    .is_some_and(|next| next.0 < end)
        };
        for (name, input) in [("A", self.a), ("B", self.b)] {
            if input.extents(self.batches).any(hits_output) {
                return Err(Fault::undefined(format_args!("C overlaps {name}")));
            }
        }
        Ok(())
    }

    fn run_batch<T: Real>(&self, batch: usize, alpha: f64, beta: f64) -> Result<(), Fault> {
        let load =
            |name, matrix: Matrix, tf32| matrix.load::<T>(batch, tf32).map_err(|fault| fault.within(name));
        let mut result = vec![T::default(); self.m * self.n];
        if alpha != 0.0 && self.k > 0 {
            multiply(
                &load("A", self.a, self.tf32)?,
                &load("B", self.b, self.tf32)?,
                &mut result,
                self.m,
                self.k,
            );
            result.iter_mut().for_each(|value| *value = *value * T::narrow(alpha));
        }
        if beta != 0.0 {
            let old = load("C", self.c, false)?;
            result.iter_mut().zip(old).for_each(|(value, old)| *value = *value + old * T::narrow(beta));
        }
        let columns = self.c.columns(batch).map_err(|fault| fault.within("C"))?;
        for (span, values) in columns.zip(result.chunks(self.m)) {
            span.write(|bytes| store(self.c.format, values, bytes));
        }
        Ok(())
    }
}

fn store<T: Real>(format: Format, values: &[T], bytes: &mut [u8]) {
    fn fill<T: Real, const WIDTH: usize>(
        values: &[T],
        bytes: &mut [u8],
        encode: impl Fn(f64) -> [u8; WIDTH],
    ) {
        bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(values)
            .for_each(|(element, &value)| *element = encode(value.into()));
    }
    match format {
        Format::F64 => fill(values, bytes, f64::to_le_bytes),
        Format::F32 => fill(values, bytes, |value| (Format::F32.encode(value) as u32).to_le_bytes()),
        Format::E4M3 | Format::E5M2 => unreachable!("no result is fp8"),
        Format::F16 | Format::Bf16 => {
            fill(values, bytes, |value| (format.nearest_bits(value) as u16).to_le_bytes())
        }
    }
}

/// Adds `a * b` to `c`. All are column-major; `a` is `m` by `k`.
fn multiply<T: Real>(a: &[T], b: &[T], c: &mut [T], m: usize, k: usize) {
    // Panels of A this large stay in cache while every column of C passes over them.
    let depth = ((1 << 16) / m).max(1).next_multiple_of(4);
    for (panel, first) in a.chunks(m * depth).zip((0..).step_by(depth)) {
        for (c, b) in c.chunks_mut(m).zip(b.chunks(k)) {
            let (fours, rest) = b[first..first + panel.len() / m].as_chunks::<4>();
            for (a, &[w, x, y, z]) in panel.chunks(4 * m).zip(fours) {
                let [p, q, r, s] = std::array::from_fn(|column| &a[column * m..][..m]);
                for (row, sum) in c[..m].iter_mut().enumerate() {
                    *sum = *sum + ((p[row] * w + q[row] * x) + (r[row] * y + s[row] * z));
                }
            }
            for (a, &weight) in panel[fours.len() * 4 * m..].chunks(m).zip(rest) {
                c.iter_mut().zip(a).for_each(|(sum, &value)| *sum = *sum + value * weight);
            }
        }
    }
}
