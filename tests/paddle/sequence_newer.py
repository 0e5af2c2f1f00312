"""Stores cases of the recurrent, loss and optimizer ops that Paddle 2 cannot judge, with PyTorch's results.

Usage: sequence_newer.py tests/data/ops/sequence.newer.jsonl, in the onnx-models environment.
PyTorch has no peepholes and the like, so those cells follow ONNX's equations, and onnxruntime confirms them.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

Tensors = dict[str, list[torch.Tensor]]
RANDOM = np.random.default_rng(1)
RECORDS: list[dict[str, Any]] = []
STEPS, BATCH, FEATURES, HIDDEN = 3, 2, 3, 2

FUNCTIONS: dict[str, tuple[int, Callable[..., torch.Tensor]]] = {
    "Relu": (0, torch.relu),
    "Tanh": (0, torch.tanh),
    "Sigmoid": (0, torch.sigmoid),
    "Softsign": (0, functional.softsign),
    "Softplus": (0, functional.softplus),
    "LeakyRelu": (1, functional.leaky_relu),
    "ThresholdedRelu": (1, lambda x, alpha: functional.threshold(x, alpha, 0)),
    "Elu": (1, functional.elu),
    "Affine": (2, lambda x, alpha, beta: alpha * x + beta),
    "ScaledTanh": (2, lambda x, alpha, beta: alpha * torch.tanh(beta * x)),
    "HardSigmoid": (2, lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1)),
}
USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN_TANH": ["Tanh"]}
# For each of ONNX's gates, its place among the op's.
ONNX_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN_TANH": [0]}


def draw(*shape: int) -> torch.Tensor:
    """Odd 64ths between -1 and 1, which half precision holds."""
    return torch.tensor(np.array((RANDOM.integers(-32, 32, shape) * 2 + 1) / 64))


def encoded(tensors: dict[str, Any]) -> dict[str, Any]:
    def encode(tensor: torch.Tensor) -> list[Any]:
        dtype = "float32" if tensor.is_floating_point() else "int64"
        return [dtype, list(tensor.shape), [float(f"{x:.8g}") for x in tensor.flatten().tolist()]]

    return {slot: [encode(tensor) for tensor in listed] for slot, listed in tensors.items()}


def record(
    op: str, attrs: Any, inputs: Tensors, run: Callable[[], Tensors], trained: str, **sides: int
) -> None:
    """`trained` lists the input slots that get gradients, and `sides` counts the unjudged outputs."""
    leaves = {
        slot: [it.requires_grad_() for it in inputs[slot]] for slot in trained.split() if slot in inputs
    }
    outputs = run()
    slots = {slot: len(tensors) for slot, tensors in outputs.items()} | sides
    entry = {"op": op, "attrs": attrs, "smooth": True, "slots": slots}
    RECORDS.append(entry | {"inputs": encoded(inputs), "outputs": encoded(outputs)})
    if leaves:
        seeds = {slot: [draw(*it.shape) for it in tensors] for slot, tensors in outputs.items()}
        torch.autograd.backward(sum(outputs.values(), []), sum(seeds.values(), []))
        grads = {slot: [it.grad for it in tensors] for slot, tensors in leaves.items()}
        RECORDS[-1] |= {"seeds": encoded(seeds), "grads": encoded(grads)}


def activations(attrs: dict[str, Any], directions: int) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    numbers = [iter(attrs.get(name, [])) for name in ("activation_alpha", "activation_beta")]

    def bound(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
        count, function = FUNCTIONS[name]
        settings = [next(values) for values in numbers[:count]]
        return lambda x: function(x, *settings)

    return [bound(name) for name in attrs.get("activations", USUAL[attrs["mode"]] * directions)]


def step(attrs: dict[str, Any], f: Any, x: Any, state: Any, weights: Any, holes: Any) -> list[torch.Tensor]:
    w, r, b_w, b_r = weights
    h, clip = state[0], attrs.get("clip", np.inf)
    xs, hs = (x @ w.T + b_w).split(HIDDEN, 1), (h @ r.T + b_r).split(HIDDEN, 1)

    def gate(function: int, total: torch.Tensor) -> Any:
        return f[function](total.clamp(-clip, clip))

    if attrs["mode"] == "GRU":
        reset, update = gate(0, xs[0] + hs[0]), gate(0, xs[1] + hs[1])
        first = (reset * h) @ r[-HIDDEN:].T + b_r[-HIDDEN:]
        candidate = gate(1, xs[2] + (reset * hs[2] if attrs.get("linear_before_reset", True) else first))
        return [(1 - update) * candidate + update * h]
    if attrs["mode"] == "LSTM":
        i = gate(0, xs[0] + hs[0] + holes[0] * state[1])
        forget = 1 - i if attrs.get("input_forget") else gate(0, xs[1] + hs[1] + holes[1] * state[1])
        c = forget * state[1] + i * gate(1, xs[2] + hs[2])
        return [gate(0, xs[3] + hs[3] + holes[2] * c) * f[2](c), c]
    return [gate(0, xs[0] + hs[0])]


def in_onnxruntime(attrs: dict[str, Any], inputs: Tensors, directions: int) -> np.ndarray:
    mode, weights = attrs["mode"], inputs["WeightList"]

    def stacked(tensors: list[torch.Tensor], order: list[int] = ONNX_ORDER[mode]) -> torch.Tensor:
        return torch.stack([torch.cat([it.split(HIDDEN)[gate] for gate in order]) for it in tensors])

    matrices, biases = weights[: 2 * directions], weights[2 * directions :]
    named = [inputs["Input"][0], stacked(matrices[::2]), stacked(matrices[1::2])]
    named += [stacked(biases).reshape(directions, -1), inputs["SequenceLength"][0], *inputs["PreState"]]
    if "Peephole" in inputs:
        named.append(stacked([it.flatten() for it in inputs["Peephole"]], [0, 2, 1]))
    arrays = [(it.float() if it.is_floating_point() else it.int()).detach().numpy() for it in named]
    stored = [numpy_helper.from_array(array, str(place)) for place, array in enumerate(arrays)]
    settings = {name: value for name, value in attrs.items() if name not in ("mode", "reverse", "is_bidirec")}
    settings["direction"] = (
        "bidirectional" if directions == 2 else "reverse" if "reverse" in attrs else "forward"
    )
    if mode == "GRU":
        settings.setdefault("linear_before_reset", 1)
    node = helper.make_node(mode.split("_")[0], [it.name for it in stored], ["y"], **settings)
    graph = helper.make_graph([node], "cell", [], [helper.make_tensor_value_info("y", 1, None)], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    y = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]
    return np.asarray(y).transpose(0, 2, 1, 3).reshape(STEPS, BATCH, -1)


def recurrent(mode: str, peepholes: bool = False, **settings: Any) -> None:
    attrs = {"mode": mode, "hidden_size": HIDDEN, **settings}
    directions, rows = 2 if "is_bidirec" in attrs else 1, HIDDEN * len(ONNX_ORDER[mode])
    matrices = [draw(rows, width) for _ in range(directions) for width in (FEATURES, HIDDEN)]
    biases = [draw(rows) for _ in range(2 * directions)]
    lengths, x = torch.tensor([2, 3]), draw(STEPS, BATCH, FEATURES)
    initial = [draw(directions, BATCH, HIDDEN) for _ in range(2 if mode == "LSTM" else 1)]
    holes = [draw(3, HIDDEN) * peepholes for _ in range(directions)]
    inputs = {"Input": [x], "PreState": initial, "WeightList": matrices + biases, "SequenceLength": [lengths]}
    inputs |= {"Peephole": holes} if peepholes else {}

    def run() -> Tensors:
        functions, outs, lasts = activations(attrs, directions), [], []
        for way in range(directions):
            state, out = [it[way] for it in initial], {}
            weights = matrices[2 * way : 2 * way + 2] + biases[2 * way : 2 * way + 2]
            for time in range(STEPS)[:: -1 if way or "reverse" in attrs else 1]:
                new = step(attrs, functions[way * len(USUAL[mode]) :], x[time], state, weights, holes[way])
                active = (time < lengths)[:, None]
                out[time], state = new[0] * active, [torch.where(active, *pair) for pair in zip(new, state)]
            outs.append(torch.stack([out[time] for time in range(STEPS)]))
            lasts.append(state)
        whole = torch.cat(outs, 2)
        np.testing.assert_allclose(
            whole.detach(), in_onnxruntime(attrs, inputs, directions), 0, 1e-5, err_msg=str(attrs)
        )
        return {"Out": [whole], "State": [torch.stack(states) for states in zip(*lasts)]}

    record("general_rnn", attrs, inputs, run, "Input PreState WeightList Peephole", Reserve=1, DropoutState=1)


def einsum(equation: str, *shapes: tuple[int, ...]) -> None:
    operands, count = [draw(*shape) for shape in shapes], len(shapes)

    def run() -> Tensors:
        return {"Out": [torch.einsum(equation, *operands)]}

    record(
        "einsum",
        {"equation": equation},
        {"Operands": operands},
        run,
        "Operands",
        InnerCache=count,
        XShape=count,
    )


def losses() -> None:
    x, target = draw(2, 3), draw(2, 3)
    attrs = {"reduction": "batchmean", "log_target": True}

    def divergence() -> Tensors:
        return {"Loss": [functional.kl_div(x, target, reduction="batchmean", log_target=True)]}

    record("kldiv_loss", attrs, {"X": [x], "Target": [target]}, divergence, "X")
    logits, label = draw(6) * 4, torch.tensor([0, 1, 0.5, 1, 0.25, 1]).double()

    def weighted() -> Tensors:
        weight = torch.tensor(3.0)
        return {
            "Out": [
                functional.binary_cross_entropy_with_logits(
                    logits, label, pos_weight=weight, reduction="none"
                )
            ]
        }

    # Paddle's Python layer hands the op this mixture of 1 and the weight.
    inputs = {"X": [logits], "Label": [label], "pos_weight": [1 + (3 - 1) * label]}
    record("sigmoid_cross_entropy_with_logits", {"exact_pos_weight": True}, inputs, weighted, "X")


def amsgrad(op: str, optimizer: Any, **attrs: Any) -> None:
    values = {"Param": draw(6), "Grad": draw(6), "Moment1": draw(6), "Moment2": draw(6).abs()}
    values |= {"Moment2Max": draw(6).abs(), "LearningRate": torch.tensor([0.125])}
    values |= {"Beta1Pow": torch.tensor([0.5**2]), "Beta2Pow": torch.tensor([0.75**2])}
    param, names = (
        values["Param"].clone(),
        {"Moment1": "exp_avg", "Moment2": "exp_avg_sq", "Moment2Max": "max_exp_avg_sq"},
    )
    param.grad = values["Grad"]
    update = optimizer([param], 0.125, (0.5, 0.75), 0.0625, attrs.get("coeff", 0), amsgrad=True)
    update.state[param] = {
        "step": torch.tensor(1.0),
        **{name: values[slot].clone() for slot, name in names.items()},
    }
    update.step()
    outputs = {
        "ParamOut": [param],
        **{f"{slot}Out": [update.state[param][name]] for slot, name in names.items()},
    }
    attrs |= {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.0625, "amsgrad": True}
    inputs = {slot: [value] for slot, value in values.items()}
    record(op, attrs, inputs, lambda: outputs, "", Beta1PowOut=1, Beta2PowOut=1)


def main() -> None:
    recurrent("LSTM", peepholes=True, is_bidirec=True)
    recurrent("GRU", linear_before_reset=False, is_bidirec=True)
    recurrent("LSTM", peepholes=True, input_forget=True, clip=0.71, reverse=True)
    recurrent(
        "GRU",
        clip=0.71,
        activations=["HardSigmoid", "Softsign"],
        activation_alpha=[0.75],
        activation_beta=[0.5],
    )
    recurrent("RNN_TANH", reverse=True, clip=0.71, activations=["Softplus"])
    names = ["Sigmoid", "LeakyRelu", "ScaledTanh", "Affine", "Elu", "ThresholdedRelu"]
    numbers: dict[str, Any] = {
        "activation_alpha": [0.25, 1.5, 0.25, 0.5, 0.125],
        "activation_beta": [0.75, 0.5],
    }
    recurrent("LSTM", is_bidirec=True, activations=names, **numbers)
    einsum("ij,kl,jk->li", (2, 3), (4, 2), (3, 4))
    einsum("bA,...Ac,c", (2, 3), (2, 3, 1), (4,))
    einsum("ij,ij,i,->j", (2, 3), (1, 3), (2,), ())
    einsum("...ii", (2, 3, 3))
    einsum("...j,j->j", (2, 2, 3), (3,))
    losses()
    amsgrad("adam", torch.optim.Adam)
    amsgrad("adamw", torch.optim.AdamW, with_decay=True, coeff=0.25)
    Path(sys.argv[1]).write_text("".join(json.dumps(it, separators=(",", ":")) + "\n" for it in RECORDS))


if __name__ == "__main__":
    main()
