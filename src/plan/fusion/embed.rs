//! Finds how the points of one loop (the guest) lie among those of another (the host).

use crate::kernel::{Affine, Loop};

/// The guest's point as a function of the host's, whose axes may have to be split for it.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Embedding {
    /// The guest's point at the host's origin.
    start: Vec<usize>,
    /// The host's axes after splitting, in order.
    pub axes: Vec<Axis>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Axis {
    /// The axis of the host that this is, or is a part of.
    pub host: usize,
    pub size: usize,
    /// How far one step moves along that axis.
    host_step: usize,
    /// The axis of the guest that one step moves along, and how far.
    guest: Option<(usize, usize)>,
}

impl Embedding {
    /// The embedding under which `in_guest` and `in_host` name the same element at every point of the host.
    pub fn find(host: &[usize], in_host: &Affine, guest: &[usize], in_guest: &Affine) -> Option<Self> {
        let mut moving: Vec<usize> =
            (0..guest.len()).filter(|&axis| guest[axis] > 1 && in_guest.strides[axis] > 0).collect();
        moving.sort_by_key(|&axis| std::cmp::Reverse(in_guest.strides[axis]));
        let (mut start, mut rest) = (vec![0; guest.len()], in_host.offset.checked_sub(in_guest.offset)?);
        for &axis in &moving {
            (start[axis], rest) = (rest / in_guest.strides[axis], rest % in_guest.strides[axis]);
        }
        let (mut last, mut axes) = (start.clone(), Vec::new());
        for (axis, (&size, &stride)) in host.iter().zip(&in_host.strides).enumerate().rev() {
            if stride == 0 || size == 1 {
                axes.push(Axis { host: axis, size, host_step: 1, guest: None });
                continue;
            }
            let (mut left, mut host_step) = (size, 1);
            while left > 1 {
                let stride = stride * host_step;
                let along = *moving.iter().find(|&&along| in_guest.strides[along] <= stride)?;
                let step = stride / in_guest.strides[along];
                let part = if step * (left - 1) < guest[along] { left } else { guest[along] / step };
                if stride % in_guest.strides[along] != 0 || part < 2 || left % part != 0 {
                    return None;
                }
                axes.push(Axis { host: axis, size: part, host_step, guest: Some((along, step)) });
                last[along] += step * (part - 1);
                (left, host_step) = (left / part, host_step * part);
            }
        }
        axes.reverse();
        let inside = rest == 0 && last.iter().zip(guest).all(|(last, size)| last < size);
        inside.then_some(Self { start, axes })
    }

    /// Pairs the axes of two loops of one shape, or puts a single point everywhere.
    pub fn by_position(host: &[usize], guest: &[usize]) -> Option<Self> {
        let axis =
            |(host, &size)| Axis { host, size, host_step: 1, guest: guest.get(host).map(|_| (host, 1)) };
        (guest.is_empty() || guest == host)
            .then(|| Self { start: vec![0; guest.len()], axes: host.iter().enumerate().map(axis).collect() })
    }

    /// Whether the host can do all that the guest does: it meets each of the guest's points once, or once a
    /// row, and folds the guest's rows in the same order.
    pub fn covers(&self, host: &Loop, guest: &Loop) -> bool {
        let mut parts: Vec<_> = self.axes.iter().filter_map(|axis| Some((axis.guest?, axis.size))).collect();
        let in_order = parts.is_sorted_by_key(|&((along, step), _)| (along, std::cmp::Reverse(step)));
        parts.sort_unstable();
        let mut covered = vec![1; guest.shape.len()];
        for ((along, step), size) in parts {
            if covered[along] != step {
                return false;
            }
            covered[along] *= size;
        }
        let mut axes = self.axes.iter().filter(|axis| axis.size > 1);
        let rows_agree = if guest.reduced.contains(&true) {
            in_order
                && axes.all(|axis| {
                    axis.guest.is_some_and(|(along, _)| guest.reduced[along] == host.reduced[axis.host])
                })
        } else {
            axes.clone().all(|axis| axis.guest.is_some())
                || axes.all(|axis| axis.guest.is_none() == host.reduced[axis.host])
        };
        covered == guest.shape && rows_agree
    }

    /// Makes the host's last axis, which must be all that it folds, run along all that the guest folds.
    /// A result for each row does not say so by itself.
    pub fn share_rows(&mut self, host: &Loop, guest: &Loop) -> Option<()> {
        let only = |body: &Loop| {
            let mut folded = (0..body.shape.len()).filter(|&axis| body.reduced[axis]);
            folded.next().filter(|_| folded.next().is_none())
        };
        let (own, along) = (only(host)?, only(guest)?);
        let (last, others) = self.axes.split_last_mut()?;
        let is_whole = last.host == own && [last.size, guest.shape[along]] == [host.shape[own]; 2];
        let is_alone = others.iter().all(|axis| axis.guest.is_none_or(|(other, _)| other != along));
        (is_whole
            && is_alone
            && self.start[along] == 0
            && *last.guest.get_or_insert((along, 1)) == (along, 1))
            .then_some(())
    }

    /// One of the guest's affines, over the host's split axes.
    pub fn carry(&self, affine: &Affine) -> Affine {
        let moved: usize = self.start.iter().zip(&affine.strides).map(|(at, stride)| at * stride).sum();
        let stride = |axis: &Axis| axis.guest.map_or(0, |(along, step)| step * affine.strides[along]);
        Affine { offset: affine.offset + moved, strides: self.axes.iter().map(stride).collect() }
    }

    /// The host with its axes split. Axes beyond the host's own are left out.
    pub fn split(&self, host: &Loop) -> Loop {
        let axes = || self.axes.iter().filter(|axis| axis.host < host.shape.len());
        let mut split = host.clone();
        split.shape = axes().map(|axis| axis.size).collect();
        split.reduced = axes().map(|axis| host.reduced[axis.host]).collect();
        for affine in split.affines_mut() {
            affine.strides = axes().map(|axis| axis.host_step * affine.strides[axis.host]).collect();
        }
        split
    }

    /// The guest over the axes of `host`, which has been split.
    pub fn moved(&self, guest: &Loop, host: &Loop) -> Loop {
        let mut moved = Loop { shape: host.shape.clone(), reduced: host.reduced.clone(), ..guest.clone() };
        moved.affines_mut().for_each(|affine| *affine = self.carry(affine));
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: usize, strides: &[usize]) -> Affine {
        Affine { offset, strides: strides.to_vec() }
    }

    #[test]
    fn a_flat_host_is_split_to_follow_a_bias() {
        let embedding = Embedding::find(&[12], &at(0, &[1]), &[3, 4], &at(0, &[4, 1])).unwrap();
        assert_eq!(Vec::from_iter(embedding.axes.iter().map(|axis| axis.size)), [3, 4]);
        assert_eq!(embedding.carry(&at(7, &[0, 1])), at(7, &[0, 1]));
    }

    #[test]
    fn a_slice_starts_inside_the_guest() {
        let embedding = Embedding::find(&[2, 2], &at(5, &[4, 1]), &[3, 4], &at(0, &[4, 1])).unwrap();
        assert_eq!(embedding.carry(&at(0, &[1, 3])), at(4, &[1, 3]));
    }

    #[test]
    fn shapes_without_a_common_refinement_have_none() {
        assert_eq!(Embedding::find(&[2, 3], &at(0, &[3, 1]), &[3, 2], &at(0, &[2, 1])), None);
        assert_eq!(Embedding::find(&[4], &at(2, &[1]), &[3, 4], &at(0, &[4, 1])), None);
    }
}
