//! A fast path matches the exact form of a loop, so a change to an op could lose it without changing a result.

use std::collections::BTreeMap;

use super::super::Isa;
use super::super::memory::{Buffers, Region};
use super::instruction::Primitive;
use super::{Loops, arithmetic, formulas, reduce, transfer};
use crate::backend::{Address, RegionId};
use crate::build::{Builder, Conv2d, Init};
use crate::ir::DType;
use crate::kernel::{Binary, Node};
use crate::passes::{Amp, Minimize, Optimizer, OptimizerKind, Pass};
use crate::plan::{Options, Plan, State, lower};

/// A bf16 step of a network that has the usual layers.
fn usual_step() -> Plan {
    let net = Builder::new();
    let [ids, labels] = ["ids", "labels"].map(|name| net.data(name, DType::Int64, &[8]));
    let images = net.data("images", DType::Fp32, &[8, 3, 64, 64]);
    let seen =
        images.conv2d("conv", Conv2d::new(32, 3).padding(1)).batch_norm("batch").relu().avg_pool2d(8, 8);
    let read = ids.embedding(net.param("table", DType::Fp32, &[50, 64], Init::Xavier), None);
    let hidden = (seen.flatten().linear("mix", 64) + read).layer_norm("layer").dropout(0.1);
    net.loss(hidden.linear("classes", 3000).cross_entropy(labels, None));
    let mut program = net.finish().unwrap();
    Minimize::new(Optimizer::new(OptimizerKind::Adam, 0.1)).run(&mut program).unwrap();
    Amp::new(DType::Bf16).apply(&mut program).unwrap();
    let feed = BTreeMap::from_iter(program.data().map(|var| (var.name.clone(), var.ty.clone().unwrap())));
    Plan::new(
        lower(&State::of(&program).unwrap(), &program.main, &feed, &[], crate::kernel::Tuning::CPU).unwrap(),
        Options::default(),
    )
}

#[test]
fn a_usual_step_takes_every_fast_path_and_not_the_slow_one() {
    let work = usual_step().work;
    let regions = Vec::from_iter(work.buffers.iter().map(|it| Region::new(it.len * it.dtype.size()).ok()));
    let addresses = Vec::from_iter((0..regions.len()).map(|id| Address { region: RegionId(id), offset: 0 }));
    let buffers = Buffers { regions: &regions, addresses: &addresses };
    for isa in Isa::available() {
        let mut used: Vec<(Primitive, bool)> = Vec::new();
        for task in &work.tasks {
            for member in Loops::new(task.kernel.loops(), isa, 2, &buffers).unwrap().members {
                let lists = member.program.phases.iter().flat_map(|phase| [&phase.head, &phase.body]);
                used.extend(lists.flatten().map(|instruction| (instruction.run, instruction.scalar)));
            }
        }
        let runs = |wanted: Primitive| {
            used.iter().any(|&(run, scalar)| !scalar && std::ptr::fn_addr_eq(run, wanted))
        };
        let pair = |inner, outer| arithmetic::pair(isa, inner, &outer, 0).unwrap();
        let others = [
            ("a sum and its rounding", pair(Binary::Add, Node::Round(DType::Bf16, 0))),
            ("a comparison and its choice", pair(Binary::Lt, Node::Select(0, 0, 0))),
            ("a class's position", arithmetic::float_positions(isa)),
            ("dropout's numbers", arithmetic::random_numbers(isa)),
            ("the overflow check", reduce::largest_magnitude(isa, DType::Bf16).unwrap()),
            ("an embedding's rows", transfer::look_up_rows(isa, DType::Bf16).unwrap()),
            ("a load in place", transfer::borrow(isa)),
            ("a store in place", transfer::bind),
            ("a row kept for a later sweep", transfer::keep),
            ("prefetching", transfer::want(true)),
        ];
        let missed = formulas::patterns(isa).into_iter().chain(others).filter(|&(_, path)| !runs(path));
        assert_eq!(Vec::from_iter(missed.map(|(name, _)| name)), [""; 0], "{isa:?}");
        assert!(!runs(arithmetic::slow), "{isa:?}");
    }
}
