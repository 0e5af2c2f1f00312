//! Flags that are out of range, contradict each other or would do nothing.

use super::sandbox;
use crate::support::Sandbox;

/// Each line has flags, then what the error must say.
fn all_refused(sandbox: &Sandbox, command: &str, cases: &str) {
    for case in cases.trim().lines() {
        let (flags, phrase) = case.split_once("=>").unwrap();
        assert_eq!(sandbox.run(&format!("{command} {flags}")).exits(2, &[phrase.trim()]).stdout, "");
    }
}

#[test]
fn the_defaults_train_and_each_bad_value_is_refused_by_name() {
    let sandbox = sandbox();
    let run = "run one.json --data x.safetensors --device cpu --dtype fp16 --optimizer adam --json";
    assert_eq!(sandbox.run(run).ok().summary()["applied"], 1);
    all_refused(
        &sandbox,
        run,
        "--loss-scale 0 => loss-scale
         --loss-scale -1 => loss-scale
         --loss-scale nan => loss-scale
         --loss-scale inf => loss-scale
         --init-scale 0 => init-scale
         --init-scale 4096 --max-scale 1024 => max-scale
         --scale-window 0 => scale-window
         --scale-factor 0.5 => scale-factor
         --clip-norm 0 => clip-norm
         --accumulate 0 => accumulate
         --grad-divisor 0 => grad-divisor
         --lr -1 => lr
         --betas 0.9 => --betas
         --betas 0.9,1 => betas
         --lr-schedule cosine => lr-schedule
         --level o4 => --level
         --batch-size 0 => --batch-size
         --steps -1 => --steps
         --threads 0 => --threads
         --eval x.safetensors --eval-every 0 => --eval-every",
    );
}

#[test]
fn flags_that_clash_or_would_do_nothing_are_refused() {
    let sandbox = sandbox();
    all_refused(
        &sandbox,
        "run one.json --device cpu --data x.safetensors --optimizer sgd",
        "--loss-scale 128 => --loss-scale does nothing without --dtype
         --level o1 => --level
         --keep-fp32 mean => --keep-fp32
         --dtype fp32 --level o1 => --level
         --dtype int64 => --dtype
         --dtype bf16 --init-scale 8 => --loss-scale dynamic
         --dtype fp16 --loss-scale 8 --scale-window 5 => --scale-window
         --dtype fp16 --no-overflow-check => overflow check
         --momentum 0.9 => --momentum
         --epsilon 0.1 => --epsilon
         --ignore-index 3 => --ignore-index
         --loss y --add-loss mse => --add-loss
         --synthetic => --synthetic
         --steps 1 --epochs 1 => --epochs
         --eval-every 1 => --eval
         --label-column 0 => --label-column
         --checkpoint-every 1 => --checkpoint
         --checkpoint a --checkpoint-keep 1 => {step}
         --save a --export ./a => both write
         --save x.safetensors => overwrite
         --export a.npz => .pdiparams
         --startup one.json => --startup",
    );
    all_refused(
        &sandbox,
        "run one.json --device cpu",
        "--optimizer sgd => --data FILE or --synthetic
         --synthetic --lr 0.1 => --optimizer
         --synthetic --clip-norm 1 => --optimizer
         --synthetic --dtype fp16 --loss-scale 8 => --optimizer
         --synthetic --checkpoint a => --optimizer
         --synthetic --optimizer sgd --shuffle => --shuffle",
    );
    all_refused(
        &sandbox,
        "",
        "rewrite one.json => --output
         convert one.json => --output
         convert one.json -o one.txt => .json
         convert one.json -o one.pdmodel => --startup-out
         bench one.json --modes fp32-o2 => --modes
         bench one.json --modes bf16,bf16-o2 => twice
         bench one.json --modes fp32 --loss-scale 8 => --loss-scale
         bench one.json --steps 0 => --steps
         train one.json => train",
    );
    all_refused(
        &Sandbox::with("paddle/mlp"),
        "run main.pdmodel --startup startup.pdmodel --synthetic --device cpu",
        "--optimizer sgd => already has an optimizer
         --add-loss mse => already has an optimizer
         --weight-decay 0.1 => --weight-decay",
    );
}
