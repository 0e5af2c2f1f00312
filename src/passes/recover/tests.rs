use super::{recover, training_of};
use crate::formats::tests::{Folder, fixture};
use crate::ir::{DType, Program, Reduction, Role};
use crate::passes::{
    AddLoss, Amp, Average, DataParallel, Level, LossKind, LossScale, Minimize, Optimizer, OptimizerKind,
    Pass, UpdateRule, append_backward, append_optimizer, copy_to_master_param, create_master_params_grads,
    master_param_to_train_param,
};
use crate::verify::verify;
use crate::{Builder, Init};

/// The passes wrote a record, and both it and a copy that went through Paddle's files, which hold none, agree
/// with the ops.
#[track_caller]
fn assert_recoverable(program: &Program, what: &str) {
    let recorded = &program.recorded().expect(what).training;
    assert_eq!(&recover(program), recorded, "{what}");
    assert_eq!(Program::from_json(&program.to_json()).unwrap().recorded(), program.recorded(), "{what}");

    let folder = Folder::new();
    let (main, startup) = (folder.path("main.pdmodel"), folder.path("startup.pdmodel"));
    program.save_with_startup(&main, &startup).unwrap();
    let again = Program::load_with_startup(&main, &startup).unwrap();
    assert_eq!((again.recorded(), &training_of(&again)), (None, recorded), "{what}, from Paddle's files");
}

fn modes() -> Vec<Amp> {
    let (fp16, bf16) = (Amp::new(DType::Fp16), Amp::new(DType::Bf16));
    vec![
        fp16.clone(),
        Amp { level: Level::O1, loss_scale: Some(LossScale::Static(8.0)), ..fp16.clone() },
        Amp { loss_scale: Some(LossScale::Static(8.0)), overflow_check: false, ..fp16 },
        Amp { level: Level::O3, ..bf16.clone() },
        Amp { level: Level::O1, overflow_check: false, ..bf16 },
    ]
}

fn tagger(rule: &UpdateRule) -> Program {
    let mut program = Program::load(fixture("cli/tagger.json")).unwrap();
    let lr_factors = vec![("table".to_owned(), 0.5)];
    let optimizer = Optimizer { warmup: 2, lr_factors, ..Optimizer::new(OptimizerKind::Adam, 0.01) };
    AddLoss::new(LossKind::CrossEntropy).run(&mut program).unwrap();
    Minimize::new(optimizer).run(&mut program).unwrap();
    rule.clone().run(&mut program).unwrap();
    program
}

#[test]
fn what_the_passes_record_is_what_their_ops_show() {
    let busy = UpdateRule { accumulate: Some(2), clip_norm: Some(1.0), ..UpdateRule::default() };
    for rule in [UpdateRule::default(), busy] {
        let plain = tagger(&rule);
        assert_recoverable(&plain, &format!("{rule:?}"));
        for amp in modes() {
            let mut half = plain.clone();
            amp.apply(&mut half).unwrap();
            assert_recoverable(&half, &format!("{rule:?}, {amp:?}"));
            for average in [Average::World, Average::By("loss.count".to_owned())] {
                let (mut program, mut pass) =
                    (half.clone(), DataParallel { average, ..DataParallel::new(2) });
                pass.run(&mut program).unwrap();
                assert_recoverable(&program, &format!("{rule:?}, {amp:?}, {pass:?}"));
            }
        }
    }
}

#[test]
fn a_rewrite_of_paddles_programs_keeps_what_was_recovered() {
    for case in ["mlp", "convbn", "seedlm", "encoder"] {
        let file = |name: &str| fixture(&format!("paddle/{case}/{name}.pdmodel"));
        let mut program = Program::load_with_startup(file("main"), file("startup")).unwrap();
        let clips = program.main.ops.iter().any(|op| op.kind == "squared_l2_norm");
        assert_eq!(training_of(&program).grad_norm.is_some(), clips, "{case}");
        Amp::new(DType::Fp16).apply(&mut program).unwrap();
        assert_recoverable(&program, case);
    }
}

#[test]
fn the_library_steps_keep_their_masters_across_an_edit() {
    let net = Builder::new();
    let frozen = net.param("frozen", DType::Fp16, &[2, 2], Init::Xavier);
    net.freeze("frozen");
    let y = net.data("x", DType::Fp16, &[-1, 2]).matmul(frozen).linear("out", 1);
    net.loss(y.mse(net.data("y", DType::Fp32, &[-1, 1])));
    let mut program = net.finish().unwrap();
    let pairs = append_backward(&mut program, "loss").unwrap();
    copy_to_master_param(&mut program, "frozen").unwrap();
    let masters = create_master_params_grads(&mut program, &pairs, 8.0).unwrap();
    let before = training_of(&program);
    assert_eq!(before.masters.len(), 3);

    program.main.ops.push(crate::passes::edit::unary("assign", "loss").output("Out", "copy"));
    assert_eq!((program.recorded(), training_of(&program)), (None, before));
    append_optimizer(&mut program, &masters, &Optimizer::new(OptimizerKind::Sgd, 0.1)).unwrap();
    master_param_to_train_param(&mut program, &masters, &pairs).unwrap();
    assert_eq!(program.recorded().unwrap().training.masters.len(), 3);
}

#[test]
fn a_copy_that_no_optimizer_follows_is_no_master() {
    let net = Builder::new();
    let y = net.data("x", DType::Fp16, &[-1, 2]).matmul(net.param("w", DType::Fp16, &[2, 1], Init::Xavier));
    net.loss(y.mse(net.data("y", DType::Fp32, &[-1, 1])));
    let mut program = net.finish().unwrap();
    copy_to_master_param(&mut program, "w").unwrap();
    assert_eq!(training_of(&program).masters.len(), 1);
    Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.1)).run(&mut program).unwrap();
    assert_recoverable(&program, "copied before the optimizer");
    copy_to_master_param(&mut program, "w").unwrap();
    assert_recoverable(&program, "copied after the optimizer");
    assert_eq!(training_of(&program).masters, []);
}

#[test]
fn an_edit_outdates_the_record() {
    let mut original = tagger(&UpdateRule::default());
    Amp::new(DType::Fp16).apply(&mut original).unwrap();
    let text = original.to_json();
    let edited = |from: &str, to: &str| {
        assert!(text.contains(from), "{from}");
        let program = Program::from_json(&text.replace(from, to)).unwrap();
        (training_of(&program), verify(&program).unwrap().len())
    };
    let (recorded, warnings) = edited("\"dropout_prob\": 0.25", "\"dropout_prob\": 0.5");
    assert_eq!((&recorded, warnings), (&original.recorded().unwrap().training, 0));
    assert_eq!(edited("\"loss_scale\": \"loss_scaling_0\"", "\"loss_scale\": \"w\""), (recorded.clone(), 1));
    assert_eq!(edited("[\"w\", \"w.master\"]", "[\"w\", \"nothing\"]"), (recorded, 1));
    let (summed, warnings) = edited("\"loss\": \"loss\"", "\"loss\": \"loss.total\"");
    assert_eq!((summed.reduction, warnings), (Reduction::Sum, 1));

    let mut sorted: serde_json::Value = serde_json::from_str(&text).unwrap();
    sorted.sort_all_objects();
    assert!(Program::from_json(&sorted.to_string()).unwrap().recorded().is_some());

    original.main.ops.retain(|op| op.role == Role::Forward);
    assert_eq!((training_of(&original).loss_scale, original.to_json().contains("training\"")), (None, false));
}

#[test]
fn the_share_of_a_rank_is_no_variable_of_the_user() {
    let text = std::fs::read_to_string(fixture("cli/one.json")).unwrap();
    let mut program = Program::from_json(&text.replace("\"y\"", "\"data_parallel.share\"")).unwrap();
    Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.1)).run(&mut program).unwrap();
    DataParallel::new(2).run(&mut program).unwrap();
    assert_eq!(training_of(&program).data_parallel.unwrap().share.unwrap(), "data_parallel.share_1");
    assert_recoverable(&program, "a taken name");
}
