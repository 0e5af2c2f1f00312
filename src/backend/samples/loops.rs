//! Random loops that use every node, dtype and pattern of strides.
//!
//! Their values are exact by construction, so that a comparison needs no tolerance and may follow any branch.
//! Functions that devices approximate come only just before a store.

use super::{Case, Sampler, tolerance};
use crate::ir::DType;
use crate::kernel::{Access, Affine, Binary, Kernel, Loop, Node, NodeId, Reduce, Scalar, Store, Ty, Unary};

const DTYPES: [DType; 12] = {
    use DType::{Bf16, Bool, Fp16, Fp32, Fp64, Int32, Int64, Uint8};
    [Fp32, Fp32, Fp32, Fp32, Bf16, Bf16, Fp16, Fp64, Bool, Uint8, Int32, Int64]
};
const TYPES: [Ty; 7] = [Ty::F32, Ty::F32, Ty::F32, Ty::F32, Ty::F64, Ty::Int, Ty::Bool];
const SIZES: [usize; 20] =
    [1, 2, 3, 4, 7, 10, 16, 17, 32, 49, 64, 100, 256, 300, 513, 768, 1040, 2500, 9000, 40000];
const SPECIALS: [f64; 12] =
    [0.0, -0.0, 1.0, 257.0, 259.0, 2049.0, 65520.0, 3e-8, -1e-40, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

/// A loop of at most `points` points, which may have a guard.
pub(crate) fn random_loop(seed: u64, points: usize) -> Case {
    let mut sampler = Sampler::new(seed);
    let body = any_loop(&mut sampler, points);
    let holds = f64::from(!sampler.one_in(3));
    let guard = sampler.one_in(8).then(|| sampler.tensor(DType::Bool, &[], |_| holds).buffer);
    sampler.finish(format!("loop {seed} over {:?}", body.shape), Kernel::Loop(body), guard)
}

pub(crate) fn group(seed: u64, members: usize, points: usize) -> Case {
    let mut sampler = Sampler::new(seed);
    let bodies = (0..members).map(|_| any_loop(&mut sampler, points)).collect();
    sampler.finish(format!("group {seed} of {members} loops"), Kernel::Group(bodies), None)
}

/// A loop over the matrix `result`, which it may overwrite.
pub(super) fn epilogue(sampler: &mut Sampler, shape: [usize; 2], result: Access) -> Loop {
    let mut builder = Builder::new(sampler, shape.to_vec(), vec![false; 2]);
    builder.push(Node::Load(result));
    builder.finish()
}

fn any_loop(sampler: &mut Sampler, mut points: usize) -> Loop {
    let mut shape = Vec::new();
    for _ in 0..sampler.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5]) {
        let fitting = SIZES.iter().filter(|&&size| size <= points).count();
        let size = SIZES[sampler.within(0..fitting)];
        shape.insert(sampler.within(0..shape.len() + 1), size);
        points /= size;
    }
    let reduces = !sampler.one_in(3);
    let reduced = shape.iter().map(|_| reduces && sampler.one_in(2)).collect();
    Builder::new(sampler, shape, reduced).finish()
}

struct Builder<'a> {
    sampler: &'a mut Sampler,
    body: Loop,
    types: Vec<Ty>,
    /// Whether data includes infinities and NaN, which would swamp every reduction if they always did.
    wild: bool,
}

impl<'a> Builder<'a> {
    fn new(sampler: &'a mut Sampler, shape: Vec<usize>, reduced: Vec<bool>) -> Self {
        let body = Loop { shape, reduced, nodes: Vec::new(), stores: Vec::new() };
        Self { wild: sampler.one_in(3), sampler, body, types: Vec::new() }
    }

    fn finish(mut self) -> Loop {
        self.load();
        for _ in 0..self.sampler.within(2..16) {
            self.grow();
        }
        let last = self.body.nodes.len() - 1;
        self.store(last);
        for _ in 0..self.sampler.within(1..5) {
            let value = self.sampler.within(0..last + 1);
            self.store(value);
        }
        if self.sampler.one_in(2) {
            self.store_function();
        }
        self.body
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.types.push(node.ty(|operand| self.types[operand]));
        self.body.nodes.push(node);
        self.types.len() - 1
    }

    fn constant(&mut self, ty: Ty, value: f64) -> NodeId {
        self.push(Node::Const(Scalar::F64(value).convert(ty)))
    }

    fn with_constant(&mut self, op: Binary, left: NodeId, value: f64) -> NodeId {
        let right = self.constant(self.types[left], value);
        self.push(Node::Binary(op, left, right))
    }

    fn convert(&mut self, value: NodeId, ty: Ty) -> NodeId {
        if self.types[value] == ty { value } else { self.push(Node::Convert(ty, value)) }
    }

    /// An earlier value, most often a recent one.
    fn operand(&mut self, ty: Ty) -> NodeId {
        let count = self.types.len();
        let first = if self.sampler.one_in(2) { 0 } else { count.saturating_sub(3) };
        let value = self.sampler.within(first..count);
        self.convert(value, ty)
    }

    fn grow(&mut self) -> NodeId {
        use Binary::{Add, And, Div, Eq, Le, Lt, Max, Min, Mul, Ne, Or, Sub};
        let ty = self.sampler.pick(&TYPES);
        let node = match self.sampler.within(0..26) {
            20..26 => self.idiom(),
            0..3 => return self.load(),
            3..7 if self.body.reduced.contains(&true) => return self.reduce(ty.max(Ty::Int)),
            7 => Node::Const(Scalar::F64(self.sampler.real()).convert(ty)),
            8 => self.lookup(),
            9 if self.sampler.one_in(2) => Node::Position(self.position()),
            9 => {
                let key = self.sampler.within(0..1 << 31) as i64 * 0x1234_5679;
                let key = self.push(Node::Const(Scalar::Int(key)));
                Node::Random { key, stream: self.sampler.within(0..9) as u32, position: self.position() }
            }
            10 => Node::Select(self.operand(Ty::Bool), self.operand(ty), self.operand(ty)),
            11 => {
                let dtype =
                    self.sampler.pick(&[DType::Bf16, DType::Bf16, DType::Fp16, DType::Int32, DType::Uint8]);
                Node::Round(dtype, self.operand(Ty::of(dtype)))
            }
            12 | 13 => {
                let ops: &[Unary] = match ty {
                    Ty::Bool => &[Unary::Not],
                    Ty::Int => &[Unary::Neg, Unary::Abs],
                    _ => &[Unary::Neg, Unary::Abs, Unary::Floor, Unary::Sqrt],
                };
                Node::Unary(self.sampler.pick(ops), self.operand(ty))
            }
            choice => {
                let ops: &[Binary] = match (ty, choice) {
                    (Ty::Bool, _) => &[And, Or, Eq, Ne],
                    (_, 14) => &[Eq, Ne, Lt, Le],
                    _ => &[Add, Sub, Mul, Add, Sub, Mul, Div, Max, Min],
                };
                Node::Binary(self.sampler.pick(ops), self.operand(ty), self.operand(ty))
            }
        };
        self.push(node)
    }

    /// Two nodes that a back end may well treat as one.
    fn idiom(&mut self) -> Node {
        use Binary::{Add, Eq, Le, Lt, Mul, Sub};
        let [a, b, c, d] = [(); 4].map(|()| self.operand(Ty::F32));
        let [first, second] = [(); 2].map(|()| self.sampler.pick(&[Add, Sub, Mul]));
        let comparison = self.sampler.pick(&[Eq, Le, Lt]);
        match self.sampler.within(0..5) {
            0 => Node::Binary(second, self.push(Node::Binary(first, a, b)), c),
            1 => Node::Binary(second, c, self.push(Node::Binary(first, a, b))),
            2 => Node::Round(DType::Bf16, self.push(Node::Binary(first, a, b))),
            3 => Node::Select(self.push(Node::Binary(comparison, a, b)), c, d),
            _ => {
                let (class, position) = (self.operand(Ty::Int), self.position());
                Node::Binary(comparison, self.push(Node::Position(position)), class)
            }
        }
    }

    fn reduce(&mut self, ty: Ty) -> NodeId {
        let (op, mut term) =
            (self.sampler.pick(&[Reduce::Sum, Reduce::Sum, Reduce::Max, Reduce::Min]), self.operand(ty));
        if op == Reduce::Sum && ty != Ty::Int {
            // Small whole numbers have the same sum in any order.
            term = self.with_constant(Binary::Max, term, -20.0);
            term = self.with_constant(Binary::Min, term, 20.0);
            term = self.push(Node::Unary(Unary::Floor, term));
        }
        let result = self.push(Node::Reduce(op, term));
        // Which of two zeros is the larger depends on the order, and adding zero hides that.
        self.with_constant(Binary::Add, result, 0.0)
    }

    /// Strides that give each point its own element, but for repeats along some of the axes not `needed`.
    fn layout(&mut self, needed: &[bool]) -> (Affine, usize) {
        let rank = self.body.shape.len();
        let mut order: Vec<usize> = (0..rank).rev().collect();
        if rank > 1 && self.sampler.one_in(5) {
            order.swap(self.sampler.within(0..rank), self.sampler.within(0..rank));
        }
        let (gaps, repeats) = (self.sampler.one_in(5), self.sampler.one_in(2));
        let (mut strides, mut len) = (vec![0; rank], 1);
        for axis in order {
            if needed.get(axis) == Some(&true) || !repeats || self.sampler.one_in(3) {
                strides[axis] = len + if gaps { self.sampler.within(0..2) } else { 0 };
                len = strides[axis] * self.body.shape[axis];
            }
        }
        let offset = if self.sampler.one_in(4) { self.sampler.within(0..20) } else { 0 };
        (Affine { offset, strides }, offset + len)
    }

    fn position(&mut self) -> Affine {
        let (position, _) = self.layout(&[]);
        // Some cross 2^32.
        let start = if self.sampler.one_in(6) { u32::MAX as usize - 40 } else { 0 };
        Affine { offset: start + position.offset, ..position }
    }

    fn access(&mut self, dtype: DType, at: Affine, len: usize) -> Access {
        let wild = self.wild;
        let view = self.sampler.tensor(dtype, &[len], |sampler| match dtype {
            DType::Bool => f64::from(sampler.one_in(2)),
            _ if wild && sampler.one_in(16) => sampler.pick(&SPECIALS),
            _ => sampler.real() * 2.0,
        });
        Access { buffer: view.buffer, dtype, at }
    }

    fn load(&mut self) -> NodeId {
        let (dtype, (at, len)) = (self.sampler.pick(&DTYPES), self.layout(&[]));
        let from = self.access(dtype, at, len);
        self.push(Node::Load(from))
    }

    fn lookup(&mut self) -> Node {
        let (dtype, (at, stride), count) =
            (self.sampler.pick(&DTYPES), self.layout(&[]), self.sampler.within(1..5));
        Node::Lookup {
            from: self.access(dtype, at, stride * count),
            index: self.operand(Ty::Int),
            stride,
            count,
        }
    }

    fn varying_axes(&self, value: NodeId) -> Vec<bool> {
        (0..self.body.shape.len()).map(|axis| self.body.varying(axis)[value]).collect()
    }

    /// Stores to a new tensor, or over one that the loop loads.
    fn store(&mut self, value: NodeId) {
        let varies = self.varying_axes(value);
        let overwritable = self.body.nodes.iter().filter_map(|node| {
            let Node::Load(from) = node else { return None };
            let fits = varies.iter().zip(&from.at.strides).all(|(&varies, &stride)| !varies || stride > 0);
            (fits && self.body.stores.iter().all(|store| store.to != *from)).then(|| from.clone())
        });
        let overwritable: Vec<Access> = overwritable.collect();
        let to = if !overwritable.is_empty() && self.sampler.one_in(3) {
            self.sampler.pick(&overwritable)
        } else {
            let dtypes: Vec<DType> =
                DTYPES.into_iter().filter(|&dtype| Ty::of(dtype) == self.types[value]).collect();
            let (dtype, (at, len)) = (self.sampler.pick(&dtypes), self.layout(&varies));
            self.access(dtype, at, len)
        };
        let value = self.convert(value, Ty::of(to.dtype));
        self.body.stores.push(Store { to, value });
    }

    fn store_function(&mut self) {
        use Unary::{Cos, Erf, Exp, Log, Log1p, Sin, Tanh};
        let dtype = self.sampler.pick(&[DType::Fp32, DType::Fp32, DType::Fp32, DType::Fp64]);
        let operand = self.operand(Ty::of(dtype));
        let node = match self.sampler.one_in(8) {
            true => Node::Binary(Binary::Pow, operand, self.operand(Ty::of(dtype))),
            false => Node::Unary(self.sampler.pick(&[Exp, Log, Log1p, Tanh, Erf, Sin, Cos]), operand),
        };
        let value = self.push(node);
        let (at, len) = self.layout(&self.varying_axes(value));
        let to = self.access(dtype, at, len);
        self.sampler.buffers[to.buffer.0].tolerance = tolerance(dtype);
        self.body.stores.push(Store { to, value });
    }
}
