//! Evaluation gives the loss of one batch of all the rows, however the loss combines its samples.

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_close, floats, number};

/// `type result = operand...`, then `all`, an axis to reduce, or `+bias` for a `scale` by 3.
fn op(line: &str) -> Value {
    let words: Vec<&str> = line.split_whitespace().collect();
    let (kind, result, mut operands) = (words[0], words[1], words[3..].to_vec());
    let attrs = match operands.pop_if(|word| *word == "all" || word.parse::<i32>().is_ok()) {
        None => json!({}),
        Some("all") => json!({"reduce_all": true}),
        Some(bias) if kind == "scale" => json!({"scale": 3, "bias": bias.parse::<i32>().unwrap()}),
        Some(axis) => json!({"dim": [axis.parse::<i32>().unwrap()]}),
    };
    let inputs = match operands[..] {
        [x, y] if kind != "sum" => json!({"X": [x], "Y": [y]}),
        _ => json!({"X": operands}),
    };
    json!({"type": kind, "inputs": inputs, "outputs": {"Out": [result]}, "attrs": attrs})
}

fn program(ops: &str) -> String {
    let common = "elementwise_mul y = x w; reduce_sum total = y all; reduce_mean mean = y all; \
                  square squares = w; reduce_sum penalty = squares all";
    let ops: Vec<Value> = common.split(';').chain(ops.split(';')).map(op).collect();
    let vars = json!([
        {"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, 2]},
        {"name": "w", "kind": "param", "dtype": "fp32", "shape": [2]},
    ]);
    let fill =
        json!({"type": "fill_constant", "outputs": {"Out": ["w"]}, "attrs": {"shape": [2], "value": 2}});
    let (main, startup) = (json!({"vars": vars, "ops": ops}), json!({"ops": [fill]}));
    json!({"format": "halfpass", "version": 1, "loss": "loss", "main": main, "startup": startup}).to_string()
}

#[test]
fn the_loss_does_not_depend_on_the_batch_size() {
    // Seven rows in batches of three. The total is 210, the mean 15, and the penalty 8.
    let cases = [
        ("reduce_sum more = x all; sum loss = total more total", 525.0),
        ("scale thrice = total +0; elementwise_sub loss = thrice total", 420.0),
        ("elementwise_mul loss = penalty total", 1680.0),
        ("elementwise_div loss = total penalty", 26.25),
        ("mean loss = total", 210.0),
        ("squared_l2_norm loss = y", 4060.0),
        ("reduce_sum columns = y 0; reduce_mean loss = columns all", 105.0),
        ("reduce_mean rows = y 1; reduce_sum loss = rows all", 105.0),
        ("reduce_sum rows = y 1; reduce_mean loss = rows all", 30.0),
        ("reduce_mean columns = y 0; reduce_sum loss = columns all", 30.0),
        ("scale thrice = mean +1; elementwise_add loss = thrice mean", 61.0),
        ("elementwise_add loss = mean penalty", 23.0),
        ("elementwise_add loss = total penalty", 218.0),
        ("scale loss = total +1", 631.0),
        ("elementwise_add both = mean total; scale thrice = both +0; sum loss = penalty thrice total", 893.0),
    ];
    let sandbox = Sandbox::new();
    sandbox
        .write_tensors("x.safetensors", [("x", floats(&[7, 2], &Vec::from_iter((1..=14u8).map(f32::from))))]);
    for (ops, expected) in cases {
        sandbox.write("net.json", program(ops));
        for flags in ["--data", "--optimizer sgd --dtype bf16 --steps 0 --data x.safetensors --eval"] {
            let run = format!("run net.json --batch-size 3 --device cpu --json {flags} x.safetensors");
            assert_close(
                &[number(&sandbox.run(&run).ok().summary()["eval"]["loss"])],
                &[expected],
                1e-6,
                ops,
            );
        }
    }
}
