//! Computing activations again saves memory, and changes no bit.

use std::collections::BTreeMap;

use super::{Case, cpu, options, reference, waves};
use crate::build::{Builder, Conv2d, Value};
use crate::ir::DType;
use crate::kernel::Tuning;
use crate::passes::Amp;
use crate::plan::Options;

fn deep(shape: [usize; 4], block: for<'a> fn(Value<'a>, &str) -> Value<'a>) -> Case {
    let net = Builder::new();
    let x = net.data("x", DType::Fp32, &shape.map(|size| size as i64));
    let y = (0..12).fold(x, |x, index| x + block(x, &format!("block{index}")));
    net.loss((y * y).mean().named("loss"));
    Case::training(net, BTreeMap::from([("x".to_owned(), waves(DType::Fp32, &shape))]), &["loss"])
}

#[test]
fn deep_networks_take_less_memory_for_the_same_bits() {
    let convolutional = deep([4, 8, 24, 24], |x, name| {
        let wide = x.conv2d(&format!("{name}.in"), Conv2d::new(16, 1)).batch_norm(name).relu();
        wide.dropout(0.2).conv2d(&format!("{name}.out"), Conv2d::new(8, 3).padding(1))
    });
    let transformer = deep([1, 6, 40, 16], |x, name| {
        let mixed = x.reshape(&[6, 40, 16]).layer_norm(name).causal_attention(&format!("{name}.mix"), 2);
        let wide = mixed.dropout(0.1).linear(&format!("{name}.in"), 64).gelu();
        wide.linear(&format!("{name}.out"), 16).reshape(&[1, 6, 40, 16])
    });
    for case in [convolutional, transformer] {
        for (dtype, fusion) in
            [(None, true), (Some(DType::Bf16), true), (Some(DType::Fp16), true), (None, false)]
        {
            let mut case = case.clone();
            dtype.into_iter().for_each(|dtype| _ = Amp::new(dtype).apply(&mut case.program).unwrap());
            let [kept, again] = [false, true].map(|recompute| {
                let options = Options { recompute, ..options(fusion, false) };
                let (engine, plan) = case.start(cpu(), options).unwrap();
                (engine.plan(plan).memory.arena_bytes, case.run(cpu(), options, 3).unwrap())
            });
            assert!(10 * again.0 <= 6 * kept.0, "{} of {} bytes in {dtype:?}", again.0, kept.0);
            assert!(kept.1["loss"].to_f64()[0].is_finite());
            assert!(again.1 == kept.1, "{dtype:?}, {fusion}");
        }
    }
}

#[test]
fn a_device_with_arithmetic_to_spare_stores_no_tanh() {
    let (net, shape) = (Builder::new(), [40, 64]);
    let y = net.data("x", DType::Fp32, &[40, 64]).linear("first", 64);
    net.loss((y * (y * y * y + y).tanh()).linear("second", 64).relu().mean());
    let case = Case::training(net, [("x".to_owned(), waves(DType::Fp32, &shape))].into(), &[]);
    let [plain, spare] = [10, 32].map(|most_repeated_operations| {
        let tuning = Some(Tuning { most_repeated_operations, ..Tuning::PLAIN });
        let options = Options { tuning, ..options(true, false) };
        let (engine, plan) = case.start(reference(), options).unwrap();
        let work = &engine.plan(plan).work;
        let written = work.tasks.iter().flat_map(|task| task.kernel.writes()).map(|it| work.bytes(it));
        (written.sum::<usize>(), case.run(reference(), options, 1).unwrap()["first.weight"].to_f64())
    });
    assert_eq!((plain.0 - spare.0, plain.1), (40 * 64 * 4, spare.1));
}
