//! Device-neutral kernels: what ops lower to, and what back ends run.
//!
//! There are few kinds. A [`Loop`] covers everything elementwise, copies, lookups, reductions, norms and
//! optimizer updates, so most ops need no back-end code and every back end gets the same fusion.
//! All kernels compute in fp32 (fp64 for fp64 data) and round what they store to nearest even.
//! No kernel is ever empty: each writes at least one element and reads at least one.

#![cfg_attr(
    not(feature = "run"),
    expect(dead_code, unused_imports, reason = "an op's definition has its lowering in every build")
)]

mod attention;
mod collective;
mod emit;
mod expr;
mod loops;
mod narrow;
pub(crate) mod scalar;
mod tuning;
mod view;
mod window;

pub(crate) use attention::{Attention, Extent, Mask};
pub(crate) use collective::{Collective, Exchange, awaited_collectives};
pub(crate) use emit::{Emitter, RangeCheck};
pub(crate) use expr::Expr;
pub(crate) use loops::{Access, Affine, Binary, Loop, Node, NodeId, Reduce, Store, Unary};
pub(crate) use narrow::{Fp8Matmul, QuantisedOperand, QuantisedProduct};
pub(crate) use scalar::{Scalar, Ty};
pub(crate) use tuning::Tuning;
pub(crate) use view::{Buffer, BufferId, View, dense_strides, offset_of};
pub(crate) use window::{Conv, ConvTarget, Pool, PoolAxis, PoolKind};

/// One run of a kernel. A GPU may need several launches for it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Dispatch {
    pub kernel: Kernel,
    /// A buffer of one bool. When it holds false the kernel writes nothing; the host never looks.
    /// Only `Loop`, `Group` and `Collective` dispatches have one.
    pub guard: Option<BufferId>,
    /// Names the dispatch in profiles and errors.
    pub label: String,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Kernel {
    Loop(Loop),
    /// Loops that touch nothing that another of them writes, run as one launch.
    Group(Vec<Loop>),
    Matmul(Matmul),
    /// Only plans for a device that has this kernel hold one.
    Attention(Box<Attention>),
    /// The same goes for this one.
    Fp8Matmul(Box<Fp8Matmul>),
    Conv(Conv),
    Pool(Pool),
    ScatterAdd(ScatterAdd),
    Collective(Collective),
}

/// `out[i] = a[i] x b[i]` for each `i` of a batch.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Matmul {
    /// `[batch, m, k]`. One of the last two strides is 1 and the other at least that axis's size, as BLAS wants.
    /// The batch stride may be 0.
    pub a: View,
    /// `[batch, k, n]`, with `a`'s dtype and the same rules on strides.
    pub b: View,
    /// Dense `[batch, m, n]`, of `a`'s dtype or, beside half inputs, fp32. It overlaps neither input.
    pub out: View,
    /// Runs after the matmul, as a separate dispatch would. Its shape is `[batch * m, n]`, it reduces nothing,
    /// writes neither input, and touches `out` only at its own element, so it may run tile by tile.
    pub epilogue: Option<Loop>,
}

/// `out[o, r, i]` is the sum of `updates[o, c, i]` over all `c` with `index[c] == r`, in a fixed order.
///
/// Rows that no index names become zero, and indices out of range are ignored.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ScatterAdd {
    /// Dense int64 `[count]`.
    pub index: View,
    /// Dense floating `[outer, count, inner]`.
    pub updates: View,
    /// Dense `[outer, rows, inner]`, of the dtype of `updates`.
    pub out: View,
}

impl Kernel {
    /// The loops over tensors in memory, a matmul's epilogue included.
    pub fn loops(&self) -> &[Loop] {
        match self {
            Self::Loop(body) => std::slice::from_ref(body),
            Self::Group(bodies) => bodies,
            Self::Matmul(matmul) => matmul.epilogue.as_slice(),
            Self::Attention(_)
            | Self::Fp8Matmul(_)
            | Self::Conv(_)
            | Self::Pool(_)
            | Self::ScatterAdd(_)
            | Self::Collective(_) => &[],
        }
    }

    /// The views read and the view written outside of [`Self::loops`] and attention.
    pub fn operands(&self) -> (Vec<&View>, Option<&View>) {
        match self {
            Self::Loop(_) | Self::Group(_) | Self::Attention(_) => (Vec::new(), None),
            Self::Matmul(Matmul { a, b, out, .. }) => (vec![a, b], Some(out)),
            Self::Fp8Matmul(it) => (it.codes.iter().chain(&it.scales).collect(), Some(&it.out)),
            Self::Conv(Conv { target, x, filter, y, .. }) => match target {
                ConvTarget::Output => (vec![x, filter], Some(y)),
                ConvTarget::Input => (vec![y, filter], Some(x)),
                ConvTarget::Filter => (vec![x, y], Some(filter)),
            },
            Self::Pool(Pool { x, y, x_grad: None, .. }) => (vec![x], Some(y)),
            Self::Pool(Pool { x, y, x_grad: Some(x_grad), .. }) => (vec![x, y], Some(x_grad)),
            Self::ScatterAdd(ScatterAdd { index, updates, out }) => (vec![index, updates], Some(out)),
            Self::Collective(Collective { input, out, .. }) => (vec![input], Some(out)),
        }
    }

    fn attention(&self) -> Option<&Attention> {
        if let Self::Attention(attention) = self { Some(attention) } else { None }
    }

    /// The buffers that it reads, with repeats.
    pub fn reads(&self) -> impl Iterator<Item = BufferId> {
        let loads = self.loops().iter().flat_map(Loop::loads).map(|access| access.buffer);
        let operands = self.operands().0.into_iter().map(|view| view.buffer);
        operands.chain(loads).chain(self.attention().into_iter().flat_map(Attention::reads))
    }

    /// The buffers that it writes, with repeats.
    pub fn writes(&self) -> impl Iterator<Item = BufferId> {
        let stores = self.loops().iter().flat_map(|body| &body.stores).map(|store| store.to.buffer);
        let out = self.operands().1.map(|view| view.buffer).into_iter();
        out.chain(stores).chain(self.attention().into_iter().flat_map(Attention::writes))
    }

    /// Replaces each buffer that it reads or writes by `new(buffer)`.
    pub fn rename(&mut self, new: impl Fn(BufferId) -> BufferId) {
        let (mut views, mut loops, mut matmuls): (Vec<&mut View>, Vec<&mut Loop>, Vec<&mut Matmul>) =
            Default::default();
        match self {
            Self::Loop(body) => loops.push(body),
            Self::Group(bodies) => loops.extend(bodies),
            Self::Matmul(matmul) => matmuls.push(matmul),
            Self::Attention(attention) => {
                let Attention { before, body, after, mask } = &mut **attention;
                matmuls.extend(before.iter_mut().chain(after));
                loops.push(body);
                if let Some(Mask { keys, plain, .. }) = mask {
                    views.push(keys);
                    loops.push(plain);
                }
            }
            Self::Fp8Matmul(matmul) => {
                let Fp8Matmul { codes, scales, out, .. } = &mut **matmul;
                views.extend(codes.iter_mut().chain(scales).chain([out]));
            }
            Self::Conv(Conv { x, filter, y, .. }) => views.extend([x, filter, y]),
            Self::Pool(Pool { x, y, x_grad, .. }) => views.extend([x, y].into_iter().chain(x_grad)),
            Self::ScatterAdd(ScatterAdd { index, updates, out }) => views.extend([index, updates, out]),
            Self::Collective(Collective { input, out, .. }) => views.extend([input, out]),
        }
        for Matmul { a, b, out, epilogue } in matmuls {
            views.extend([a, b, out]);
            loops.extend(epilogue);
        }
        views.into_iter().for_each(|view| view.buffer = new(view.buffer));
        loops.into_iter().flat_map(Loop::accesses_mut).for_each(|access| access.buffer = new(access.buffer));
    }
}
