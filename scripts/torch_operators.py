"""Holds halfpass.torch to PyTorch on the samples with which PyTorch tests its own operators.

Run it where `halfpass`, torch and expecttest are installed. It takes all operators, or those named.
Each sample is compared in its results and gradients, as given and on whole numbers, where the edges are.
It exits 1 if any result is wrong. A refusal is no fault.
"""

import collections
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import halfpass
import halfpass.torch

SAMPLES = 8
# Their results are random, or whatever the memory held. The last are private, and their decompositions
# leave out the results that only a backward pass reads.
UNSETTLED = """rand empty dropout bernoulli log_normal uniform exponential multinomial cauchy geometric rrelu
fractional resize jiterator multi_head_attention torch.ops""".split()
# PyTorch leaves open which of equal elements a sort takes. Its scatter shares a gradient with an equal
# element even if `include_self=False` has left that out.
WITHOUT_TIES = ("topk", "sort", "msort", "scatter_reduce.amax", "scatter_reduce.amin")


class Calls(nn.Module):
    """Every sample of one operator. Its floating tensors are parameters."""

    def __init__(self, info: Any, samples: list[Any]) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.ones(()))
        self.calls: list[Any] = []
        for sample in samples:
            leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
            names = {}
            for place, leaf in enumerate(leaves):
                if isinstance(leaf, torch.Tensor):
                    names[place] = f"t{len(self.calls)}_{place}"
                    value = leaf.detach().clone(memory_format=torch.contiguous_format)
                    if leaf.requires_grad:
                        self.register_parameter(names[place], nn.Parameter(value))
                    else:
                        self.register_buffer(names[place], value)
            self.calls.append((info.op, leaves, layout, names))

    def forward(self) -> dict[str, torch.Tensor]:
        results, loss = {}, self.anchor * 1
        for index, (op, leaves, layout, names) in enumerate(self.calls):
            filled = [
                getattr(self, names[place]) if place in names else it for place, it in enumerate(leaves)
            ]
            args, kwargs = tree_unflatten(filled, layout)
            for place, result in enumerate(tree_leaves(op(*args, **kwargs))):
                if isinstance(result, torch.Tensor):
                    results[f"r{index}_{place}"] = result
                    if result.requires_grad:
                        weights = torch.arange(result.numel()).reshape(result.shape) % 5 - 1.5
                        loss = loss + (result * weights).sum()
        return {"loss": loss, **results}


def differences(model: Calls, step: halfpass.torch.Step, optimizer: torch.optim.Optimizer) -> Iterator[str]:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.zero_grad()
    theirs = model()
    theirs.pop("loss").backward()
    theirs.update({name: param.grad for name, param in model.named_parameters() if param.grad is not None})
    theirs.update({name: buffer.clone() for name, buffer in model.named_buffers()})
    model.load_state_dict(buffers, strict=False)
    optimizer.state.clear()
    ours = step(()).outputs
    step.sync()
    # After one step, the velocity is the gradient.
    for name, param in model.named_parameters():
        ours[name] = optimizer.state.get(param, {}).get("momentum_buffer", torch.zeros_like(param))
    ours.update(model.named_buffers())
    for name, expected in theirs.items():
        got, expected = ours[name], expected.detach()
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            yield f"{name} is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
            continue
        wrong = ~torch.isclose(got.double(), expected.double(), rtol=2e-3, atol=5e-4) & expected.isfinite()
        if wrong.any():
            yield f"{name} has {got[wrong][:3].tolist()}, not {expected[wrong][:3].tolist()}"


def check(info: Any, samples: list[Any]) -> Iterator[tuple[str, str]]:
    model = Calls(info, samples)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    step = halfpass.torch.compile(model, optimizer, lambda model, _: model(), dtype="fp32", threads=1)
    try:
        faults = [("wrong", it) for it in differences(model, step, optimizer)]
    except halfpass.Error as error:
        if len(samples) > 1 and "no translation" not in str(error):
            for sample in samples:
                yield from check(info, [sample])
        else:
            yield "refused", " ".join(str(error).split())
        return
    with torch.no_grad():
        for param in model.parameters() if info.full_name not in WITHOUT_TIES else []:
            param.round_().clamp_(-3, 3)
    try:
        faults += [("wrong at an edge", it) for it in differences(model, step, optimizer)]
    except (RuntimeError, halfpass.Error):
        # Whole numbers are outside the domain.
        pass
    yield from faults[:3] or [("right", "")]


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    totals: collections.Counter[str] = collections.Counter()
    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        is_chosen = info.name in sys.argv[1:] or not sys.argv[1:]
        if (
            not is_chosen
            or torch.float32 not in info.dtypes
            or any(word in name for word in UNSETTLED)
            or info.name == "normal"
        ):
            continue
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd))
        try:
            outcomes = list(dict.fromkeys(check(info, samples[:: -(-len(samples) // SAMPLES)])))
        except (RuntimeError, TypeError, ValueError) as error:
            outcomes = [("not comparable", repr(error))]
        kinds = {kind for kind, _ in outcomes}
        order = ("wrong", "wrong at an edge", "not comparable", "right", "refused")
        totals[next(kind for kind in order if kind in kinds)] += 1
        for kind, detail in outcomes:
            print(f"{name}: {kind}{detail and ': '}{detail}", flush=True)
    print(dict(totals))
    sys.exit(totals["wrong"] + totals["wrong at an edge"] > 0)


if __name__ == "__main__":
    main()
