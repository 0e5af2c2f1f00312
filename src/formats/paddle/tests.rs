use bytes::Bytes;
use prost::Message;

use super::wire::{BlockDesc, OpDesc, ProgramDesc, VarDesc, encode};
use super::{attr, op, roles, to_bytes};
use crate::formats::tests::{Folder, assert_fails, assert_round_trip, fixture};
use crate::ir::{Attr, Block, DType, Op, Program, Role, TensorType, Var, VarKind};
use crate::{Result, verify};

fn case(name: &str) -> Program {
    let folder = fixture("paddle").join(name);
    Program::load_with_startup(folder.join("main.pdmodel"), folder.join("startup.pdmodel")).unwrap()
}

fn export() -> Program {
    Program::load(fixture("paddle/inference/model.pdmodel")).unwrap()
}

fn decoded<M: Message + Default>(bytes: &Bytes) -> M {
    M::decode(bytes.clone()).unwrap()
}

fn written_blocks(program: &Program) -> Vec<BlockDesc> {
    decoded::<ProgramDesc>(&to_bytes(program).unwrap().0.into()).blocks.iter().map(decoded).collect()
}

fn written_ops(program: &Program) -> Vec<OpDesc> {
    written_blocks(program)[0].ops.iter().map(decoded).collect()
}

fn reread(program: &Program) -> Program {
    Program::load(Folder::new().write("again.pdmodel", to_bytes(program).unwrap().0)).unwrap()
}

/// A case's main file with its blocks edited.
fn edited(name: &str, edit: impl FnOnce(&mut Vec<BlockDesc>)) -> Vec<u8> {
    let bytes = std::fs::read(fixture("paddle").join(name).join("main.pdmodel")).unwrap();
    let mut program: ProgramDesc = decoded(&bytes.into());
    let mut blocks = program.blocks.iter().map(decoded).collect();
    edit(&mut blocks);
    program.blocks = blocks.iter().map(encode).collect();
    program.encode_to_vec()
}

fn edit_all<M: Message + Default>(messages: &mut [Bytes], mut edit: impl FnMut(&mut M)) {
    for bytes in messages {
        let mut message = decoded(bytes);
        edit(&mut message);
        *bytes = encode(&message);
    }
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Program> {
    Program::load(Folder::new().write("main.pdmodel", bytes))
}

fn kinds(program: &Program) -> Vec<(&str, VarKind)> {
    program.main.vars().map(|var| (var.name.as_str(), var.kind)).collect()
}

#[test]
fn every_case_comes_back_byte_for_byte() {
    assert_round_trip(&fixture("paddle/inference/model.pdmodel"), None);
    let cases = fixture("paddle").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let cases: Vec<_> = cases.filter(|case| case.join("main.pdmodel").exists()).collect();
    assert!(cases.len() >= 10);
    for case in cases {
        assert_round_trip(&case.join("main.pdmodel"), Some(&case.join("startup.pdmodel")));
        assert_round_trip(&case.join("forward.pdmodel"), None);
    }
}

#[test]
fn what_the_ir_cannot_hold_comes_back_too() {
    let bytes = edited("linear", |blocks| {
        edit_all(&mut blocks[0].ops, |desc: &mut OpDesc| {
            desc.is_target = Some(false);
            desc.attrs.push(attr::desc("twice", &Attr::Int(1)));
            desc.attrs.push(attr::desc("twice", &Attr::Long(2)));
            desc.attrs.push(attr::desc("binary", &Attr::Str(String::new())));
            desc.attrs.last_mut().unwrap().text = Some(Bytes::from_static(b"\xFF\0"));
            desc.attrs.push(attr::desc("future", &Attr::Int(1)));
            desc.attrs.last_mut().unwrap().kind = Some(99);
            op::set(desc, roles::ROLE_VARS, &Attr::Strs(vec!["long gone".to_owned()]));
        });
        edit_all(&mut blocks[0].vars[..1], |desc: &mut VarDesc| desc.ty.as_mut().unwrap().kind = Some(77));
        blocks.push(BlockDesc { index: Some(1), parent: Some(0), ..BlockDesc::default() });
    });
    assert_round_trip(&Folder::new().write("main.pdmodel", bytes), None);
}

#[test]
fn only_notable_attributes_are_shown() {
    let program = case("convbn");
    let listing = program.main.ops[0].to_string();
    assert_eq!(listing, "conv2d_0.tmp_0 = conv2d(Filter=conv2d_0.w_0, Input=x) {paddings=[1, 1]}");
    assert!(program.main.ops.iter().all(|op| op.paddle.is_some()));
    assert_eq!(program.loss.as_deref(), Some("mean_0.tmp_0"));
}

#[test]
fn edits_win_over_the_extras() {
    let mut program = case("convbn");
    let conv = &mut program.main.ops[0];
    conv.attrs.remove("paddings");
    conv.attrs.set("groups", 3i64);
    conv.role = Role::Lr;
    conv.inputs.rename("x", "copy");
    let x = program.main.var("x").unwrap().clone();
    let ty = Some(TensorType::new(DType::Bf16, [2]));
    program.main.declare(Var { name: "copy".to_owned(), kind: VarKind::State, ty: ty.clone(), ..x });

    let conv = &written_ops(&program)[0];
    assert_eq!(op::get(conv, "paddings"), Some(Attr::Ints(vec![0, 0])));
    assert_eq!(op::get(conv, "groups"), Some(Attr::Int(3)));
    assert_eq!((roles::stored_bits(conv), op::get(conv, "use_cudnn")), (Some(16), Some(true.into())));
    let again = reread(&program);
    assert_eq!(again.main.ops[0].inputs.first("Input"), Some("copy"));
    assert_eq!(again.main.var("copy").map(|var| (var.kind, &var.ty)), Some((VarKind::State, &ty)));
}

#[test]
fn the_loss_marks_and_role_vars_follow_edits() {
    let mut program = case("mlp");
    let loss = program.loss.clone().unwrap();
    let at = program.main.ops.iter().position(|op| op.outputs.first("Out") == Some(&loss)).unwrap();
    program.main.ops[at].outputs.rename(&loss, "raw");
    program.main.ops.insert(at + 1, Op::new("assign").input("X", "raw").output("Out", &loss));
    let aliases = [("fc_0.b_0@GRAD".to_owned(), "renamed".to_owned())].into();
    program.main.ops.iter_mut().for_each(|op| op.rename_all(&aliases));
    program.main.retain_vars(|var| var.name != "fc_0.b_0@GRAD");

    let ops = written_ops(&program);
    let bits: Vec<_> = ops[at..at + 4].iter().filter_map(roles::stored_bits).collect();
    assert_eq!(bits, [0, 256, 257, 1]);
    let role_vars: Vec<_> = ops.iter().filter_map(|desc| op::get(desc, roles::ROLE_VARS)).collect();
    assert!(role_vars.contains(&Attr::Strs(vec!["fc_0.b_0".to_owned(), "renamed".to_owned()])));
    assert!(!format!("{role_vars:?}").contains("fc_0.b_0@GRAD"));
}

#[test]
fn blocks_are_renumbered_when_ops_move_into_a_new_one() {
    let mut program = case("control_flow");
    program.main.declare(Var::new("go", VarKind::Data, TensorType::new(DType::Bool, [1])));
    let mut guard = Op::new("conditional_block").input("Cond", "go");
    guard.blocks.push(Block::default());
    guard.blocks[0].ops = std::mem::take(&mut program.main.ops);
    (program.main.ops, program.loss) = (vec![guard], None);

    let blocks = written_blocks(&program);
    assert_eq!(Vec::from_iter(blocks.iter().map(BlockDesc::parent)), [-1, 0, 1, 1, 1, 1, 1, 1]);
    assert_eq!(Vec::from_iter(blocks.iter().filter_map(|block| block.forward_block)), [4, 3, 2]);
    let again = reread(&program);
    let guard = &again.main.ops[0];
    assert_eq!(again.main.var(guard.outputs.first("Scope").unwrap()).unwrap().ty, None);
    assert!(guard.inputs.get("Input").contains(&"x".to_owned()));
    assert_eq!(again.main.nested_ops().count(), program.main.nested_ops().count());
}

#[test]
fn an_export_has_data_outputs_parameters_and_weights() {
    let mut program = export();
    verify(&program).unwrap();
    assert_eq!(Vec::from_iter(program.data().map(|var| &var.name)), ["x"]);
    assert_eq!(program.outputs, ["save_infer_model/scale_0.tmp_0"]);
    let trained = case("convbn");
    let trainable = trained.params().filter(|var| var.is_trainable());
    assert!(program.params().map(|var| &var.name).eq(trainable.map(|var| &var.name)));
    let last = crate::read_tensors(fixture("paddle/convbn/final.safetensors")).unwrap();
    assert_eq!(program.weights, last);

    // Without its feed ops, and beside a flagged parameter, the file must flag the others.
    program.main.declare(Var::new("new", VarKind::Param, TensorType::new(DType::Fp32, [1])));
    program.main.ops.push(Op::new("assign").input("X", "new").output("Out", "new").with_role(Role::Optimize));
    assert_eq!(kinds(&reread(&program)), kinds(&program));
}

#[test]
fn an_old_file_without_flags_has_its_kinds_inferred() {
    let mut desc: ProgramDesc = decoded(&Bytes::from(edited("mlp", |blocks| {
        edit_all(&mut blocks[0].vars, |desc: &mut VarDesc| {
            (desc.is_parameter, desc.need_check_feed, desc.stop_gradient) = (None, None, None);
        });
    })));
    desc.version = None;
    assert_eq!(kinds(&load(desc.encode_to_vec()).unwrap()), kinds(&case("mlp")));
    assert_round_trip(&Folder::new().write("old.pdmodel", desc.encode_to_vec()), None);
}

#[test]
fn weights_are_never_lost_or_mismatched() {
    let (folder, mut program) = (Folder::new(), export());
    folder.write("a.pdiparams", "someone else's");
    assert_fails(program.save(folder.path("a.pdmodel")), &["a.pdiparams", "move it away"]);
    assert_eq!(folder.files(), ["a.pdiparams"]);

    program.save(folder.path("b.pdmodel")).unwrap();
    let whole = folder.read("b.pdiparams");
    folder.write("b.pdiparams", &whole[..whole.len() - 1]);
    assert_fails(Program::load(folder.path("b.pdmodel")), &["b.pdiparams", "truncated"]);

    program.weights.pop_first();
    program.save(folder.path("c.pdmodel")).unwrap();
    assert_eq!(Program::load(folder.path("c.pdmodel")).unwrap().weights, program.weights);
}

#[test]
fn a_startup_program_needs_its_own_file() {
    let (folder, program) = (Folder::new(), case("linear"));
    assert_fails(program.save(folder.path("a.pdmodel")), &["`startup_out`"]);
    assert_fails(program.save_with_startup(folder.path("a.pdmodel"), folder.path("no/s")), &["folder"]);
    assert_fails(program.save_with_startup(folder.path("a.json"), folder.path("s")), &["leave out"]);
    assert_eq!(folder.files(), [""; 0]);
    let [main, startup] = ["main", "startup"].map(|name| fixture(&format!("paddle/linear/{name}.pdmodel")));
    assert_fails(Program::load_with_startup(startup, &main), &["main.pdmodel", "is a main program"]);
    let renamed = folder.write("__model__", std::fs::read(main).unwrap());
    assert_eq!(Program::load(renamed).unwrap().main, program.main);
}

#[test]
fn a_block_may_be_its_own_forward_block() {
    assert!(load(edited("control_flow", |blocks| blocks[1].forward_block = Some(1))).is_ok());
    assert_fails(
        load(edited("control_flow", |blocks| blocks[1].forward_block = Some(7))),
        &["forward block"],
    );
}

#[test]
fn damage_is_an_error_even_where_protobuf_parses() {
    let whole = edited("linear", |_| {});
    assert_fails(load(&whole[..whole.len() / 2]), &["main.pdmodel", "truncated"]);
    let pointed = |index| {
        edited("control_flow", |blocks| {
            edit_all(&mut blocks[1].ops[..1], |desc| op::set(desc, "sub_block", &Attr::Block(index)));
        })
    };
    assert_fails(load(pointed(1)), &["block 1 contains itself"]);
    assert_fails(load(pointed(70)), &["block 70, which does not exist"]);
    type Edit = fn(&mut Vec<BlockDesc>);
    let edits: [(Edit, &str); 6] = [
        (|blocks| blocks.clear(), "no blocks"),
        (|blocks| blocks[2].index = Some(3), "block 2"),
        (|blocks| blocks[2].parent = Some(9), "no valid parent"),
        (|blocks| edit_all(&mut blocks[0].ops, |desc: &mut OpDesc| desc.kind = None), "an op has no type"),
        (|blocks| edit_all(&mut blocks[0].vars, |desc: &mut VarDesc| desc.ty = None), "has no type"),
        (|blocks| blocks[0].vars.extend_from_within(..1), "declared twice"),
    ];
    for (edit, phrase) in edits {
        assert_fails(load(edited("control_flow", edit)), &[phrase, "main.pdmodel"]);
    }
}
