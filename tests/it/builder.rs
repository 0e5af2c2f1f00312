//! The builder's types, initialisers and errors. `slow_reference` checks what its layers compute.

use halfpass::{Builder, Conv2d, DType, Init, Op, Session, Value};

use crate::backward::on_cpu;
use crate::support::floats;

type Mistake = for<'a> fn(&'a Builder, Value<'a>) -> Value<'a>;

#[test]
fn the_first_mistake_is_reported_with_its_layer() {
    let mistakes: [(Mistake, &str); 22] = [
        (|_, x| x.linear("fc", 3).linear("fc", 3), "linear `fc`: it needs param fc.weight: fp32[3, 3], but"),
        (|_, x| x.linear("fc", usize::MAX), "linear `fc`: 18446744073709551615 is too large"),
        (|_, x| x.cast(DType::Int64).linear("fc", 3), "linear `fc`: `x.int64` is int64[-1, 4, 6]; cast it"),
        (|_, x| x.mean().layer_norm("norm"), "layer_norm `norm`: `reduce_mean` is fp32[], but needs an axis"),
        (
            |_, x| x.transpose(&[1, 0, 2]).batch_norm("norm"),
            "batch_norm `norm`: `transpose` is fp32[4, -1, 6]",
        ),
        (|_, x| x.conv2d("conv", Conv2d::new(2, 3)), "conv2d `conv`: "),
        (|_, x| x.conv2d("conv", Conv2d::new(2, 3).groups(0)), "the groups (0) must divide the 4 channels"),
        (|_, x| x.reshape(&[0, 1, 4, 6]).max_pool2d(2, 0), "max_pool2d: "),
        (|_, x| x.attention("self", 4), "attention `self`: `x` is fp32[-1, 4, 6], but must be"),
        (|_, x| x.causal_attention("self", 0), "that 0 heads divide"),
        (|_, x| x.dropout(1.5), "dropout: "),
        (|_, x| x + x.cast(DType::Fp16), "add: `x` is fp32 but `x.fp16` is fp16"),
        (|_, x| x.mse(x.mean()), "mse: `x` is fp32[-1, 4, 6] but `reduce_mean` is fp32[]"),
        (|_, x| x.cross_entropy(x, None), "cross_entropy: `x` is fp32[-1, 4, 6], so"),
        (|_, x| x.apply(Op::new("rellu")), "did you mean `relu`?"),
        (|_, x| x.named("y"), "`x` is not computed by an op"),
        (|_, x| x.relu().named("x"), "named `x`: the program already has a variable `x`"),
        (|net, _| net.get("X"), "there is no variable `X`; did you mean `x`?"),
        (|net, _| net.data("x", DType::Fp32, &[1]), "data `x`: the program already has"),
        (
            |net, _| net.param("w", DType::Fp16, &[1], Init::Constant(1e5)),
            "param `w`: Constant(100000.0) cannot",
        ),
        (|net, _| net.param("w", DType::Fp32, &[1], Init::Uniform(1.0, -1.0)), "the lower bound first"),
        (|_, x| x, "loss: `tanh` is fp32[-1, 4, 6], but a loss is one number"),
    ];
    for (mistake, phrase) in mistakes {
        let net = Builder::new();
        let wrong = mistake(&net, net.data("x", DType::Fp32, &[-1, 4, 6]));
        net.loss(wrong.tanh());
        let error = net.finish().unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}\nlacks: {phrase}");
    }
}

#[test]
fn a_value_of_another_builder_is_refused() {
    let (net, other) = (Builder::new(), Builder::new());
    net.output(other.data("x", DType::Fp32, &[1]).relu());
    assert!(net.finish().unwrap_err().to_string().contains("another builder"));
}

#[test]
fn layers_on_half_inputs_are_half_but_norms_and_losses_are_not() {
    let net = Builder::new();
    let x = net.data("x", DType::Bf16, &[-1, 2, 4, 4]).conv2d("conv", Conv2d::new(4, 3).groups(2));
    let x = x.batch_norm("bn").reshape(&[0, 4, 4]).layer_norm("ln").causal_attention("self", 2);
    let loss = x.cross_entropy(net.data("label", DType::Int64, &[-1, 4]), Some(0));
    assert_eq!([x, loss].map(|value| value.ty().unwrap().to_string()), ["bf16[-1, 4, 4]", "fp32[]"]);
    let program = net.finish().unwrap();
    let wide = program.main.vars().filter(|var| var.is_persistable() && var.dtype() != Some(DType::Bf16));
    let wide: Vec<&str> = wide.map(|var| var.name.as_str()).collect();
    assert_eq!(wide, ["bn.weight", "bn.bias", "bn.mean", "bn.variance", "ln.weight", "ln.bias"]);
}

#[test]
fn initialisers_give_their_means_and_deviations() {
    let net = Builder::new();
    let torch = |fan_in: f64| (3.0 * fan_in).sqrt().recip();
    let declared: [(&str, &[usize], Init, f64, f64); 6] = [
        ("constant", &[4], Init::Constant(0.25), 0.25, 0.0),
        ("uniform", &[9000], Init::Uniform(1.0, 4.0), 2.5, 0.75f64.sqrt()),
        ("normal", &[9000], Init::Normal(-1.0, 0.5), -1.0, 0.5),
        ("xavier", &[50, 150], Init::Xavier, 0.0, 0.1),
        ("kaiming", &[50, 150], Init::Kaiming, 0.0, 0.2),
        ("filter", &[200, 2, 5, 5], Init::Kaiming, 0.0, 0.2),
    ];
    let mut expected = vec![("conv.weight", 0.0, torch(72.0)), ("fc.weight", 0.0, torch(100.0))];
    for (name, shape, init, mean, deviation) in declared {
        net.param(name, DType::Fp32, shape, init);
        expected.push((name, mean, deviation));
    }
    let x = net.data("x", DType::Fp32, &[-1, 8, 3, 3]);
    net.output(x.conv2d("conv", Conv2d::new(100, 3)).flatten().linear("fc", 80));
    let mut session = Session::new(&net.finish().unwrap(), on_cpu([])).unwrap();
    for (name, mean, deviation) in expected {
        let values = session.get(name).unwrap().to_f64();
        let moment = |power| values.iter().map(|x| (x - mean).powi(power)).sum::<f64>() / values.len() as f64;
        assert!(moment(1).abs() <= 0.05 * deviation, "the mean of {name} is {} off", moment(1));
        assert!((moment(2).sqrt() - deviation).abs() <= 0.03 * deviation, "{name}: {}", moment(2).sqrt());
    }
}

#[test]
fn a_layer_uses_a_parameter_declared_under_its_name() {
    let net = Builder::new();
    net.param("fc.weight", DType::Fp32, &[2, 1], Init::Constant(3.0));
    net.param("fc.bias", DType::Fp32, &[1], Init::Constant(1.0));
    let y = net.data("x", DType::Fp32, &[-1, 2]).linear("fc", 1);
    net.output(y);
    // The first handle follows the new name.
    y.named("y");
    net.loss(((y - 2.0) / 4.0).mean());
    let program = net.finish().unwrap();
    assert_eq!(program.outputs, ["y"]);
    let batch = [("x".to_owned(), floats(&[1, 2], &[1.0, 2.0]))].into();
    assert_eq!(Session::new(&program, on_cpu([])).unwrap().step(&batch).unwrap().loss, Some(2.0));
}
