"""Describes an exported graph to Rust, which translates it. `src/formats/torch/export.rs` has the layout."""

from __future__ import annotations

import collections
import json
import operator
import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from .._native import Error
from .._tensors import to_native
from ._survey import DTYPES, Survey
from ._watch import SOURCE, WITHOUT_AUTOCAST, refusal

#: The key of a node's `meta["custom"]` that has the operator from before the decomposition.
ATEN = "halfpass_aten"


class Graph:
    """The nodes that the results and the buffers depend on. `inputs` and `results` give the names."""

    def __init__(
        self,
        exported: ExportedProgram,
        root: nn.Module,
        survey: Survey,
        inputs: list[str],
        results: list[str],
    ) -> None:
        self._survey = survey
        self._names: dict[fx.Node, str] = {}
        self._literals: dict[str, torch.Tensor] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        (output,) = exported.graph.find_nodes(op="output")
        written = list(zip(exported.graph_signature.output_specs, output.args[0]))
        # A step changes no tensor of the batch, and has no effects such as printing.
        dropped = (OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN)
        written = [(spec, node) for spec, node in written if spec.kind not in dropped]
        needed = _behind([node for _, node in written])
        own = {
            **dict(root.named_parameters(remove_duplicate=False)),
            **dict(root.named_buffers(remove_duplicate=False)),
        }
        tensors = {**exported.constants, **own}

        described, given = [], iter(inputs)
        for spec, node in zip(
            exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder")
        ):
            if spec.kind == InputKind.USER_INPUT:
                self._names[node] = next(given)
                described += [{"name": self._names[node], "dtype": _dtype(node.meta["val"])}] * (
                    node in needed
                )
            elif node in needed and spec.kind != InputKind.TOKEN:
                self._names[node] = self._name_of(tensors[spec.target], spec.target)
        nodes = [self._node(node) for node in exported.graph.nodes if node in needed and _computes(node)]
        returned = [self._argument(node) for spec, node in written if spec.kind == OutputKind.USER_OUTPUT]
        changed = [
            (tensors.get(spec.target), node) for spec, node in written if spec.kind != OutputKind.USER_OUTPUT
        ]
        #: The buffers that a step changes.
        self.updates = {self._updated(tensor, node): self._argument(node) for tensor, node in changed}
        self.inputs = [it["name"] for it in described]
        self.constants = to_native(self._literals)
        if clash := set(results) & set(survey.tensors):
            raise Error(
                f"the result `{clash.pop()}` has the name of one of the model's tensors; give it another"
            )
        self._layout = {
            "inputs": described,
            "nodes": nodes,
            "outputs": list(zip(results, returned)),
            "updates": list(self.updates.items()),
        }
        del self._names, self._survey

    def to_json(self, survey: Survey, trained: Collection[str]) -> str:
        state = [
            {
                "name": name,
                "dtype": DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "is_parameter": name in trained
                or (isinstance(tensor, nn.Parameter) and name not in self.updates),
                "is_trained": name in trained,
            }
            for name, tensor in survey.tensors.items()
        ]
        return json.dumps({**self._layout, "state": state})

    def _name_of(self, tensor: Any, target: str) -> str:
        """That of a tensor of the model, or else one for a constant."""
        known = self._survey.names.get(id(tensor))
        alike = (
            name
            for name, own in self._survey.tensors.items()
            if own.device == tensor.device and own.is_set_to(tensor)
        )
        if name := known or next(alike, None):
            return name
        if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
            raise Error(f"`{self._path(target)}` is {tensor.dtype} and {tensor.layout}, which halfpass lacks")
        # Two graphs may share a session, where one name must mean one value.
        ((dtype, shape, data),) = to_native({target: tensor}).values()
        name = f"@constant.{zlib.crc32(data.data, zlib.crc32(f'{dtype}{shape}'.encode())):08x}"
        self._literals[name] = tensor.detach().clone()
        return name

    def _updated(self, tensor: torch.Tensor | None, node: fx.Node) -> str:
        name = self._survey.names.get(id(tensor))
        if tensor is None or name is None or tensor.requires_grad:
            what = f"the parameter `{name}`" if name else "a tensor that is no buffer"
            fix = "change it between steps, after `sync()`, or register it as a buffer"
            raise refusal(f"the forward pass changes {what}; {fix}", node.meta.get("custom", {}).get(SOURCE))
        return name

    def _path(self, exported: str) -> str:
        """A path in the root module as the user knows it."""
        first, place, *rest = [*exported.split("."), ""][: max(2, exported.count(".") + 1)]
        if first != "parts" or not place.isdigit():
            return exported
        return ".".join(filter(None, [self._survey.roots[int(place)], *rest]))

    def _node(self, node: fx.Node) -> dict[str, Any]:
        custom = node.meta.get("custom", {})
        paths = [
            path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith("parts.")
        ]
        module = self._path(paths[-1]) if paths else ""
        given, defaults = _arguments(node)
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        target = str(node.target) if is_operator else getattr(node.target, "__name__", str(node.target))
        if target == "with_effects":
            target = str(node.args[1])
        if _only_restrides(node):
            target, given, defaults = "aten.clone.default", {"self": node.args[0]}, {}
        # Counting within a module keeps a name the same in other traces, where a policy may mean it.
        stem = f"{module}/{target.split('.')[1].lstrip('_') if is_operator else 'size'}"
        self._names[node] = f"{stem}_{self._counts[stem]}" if self._counts[stem] else stem
        self._counts[stem] += 1
        values = node.meta.get("val")
        tensors = [
            it
            for it in (values if isinstance(values, list | tuple) else [values])
            if isinstance(it, torch.Tensor)
        ]
        return {
            "name": self._names[node],
            "target": target,
            "arguments": {name: self._argument(value) for name, value in given.items()},
            "defaults": {name: self._argument(value) for name, value in defaults.items()},
            "results": [
                {"dtype": _dtype(it), "shape": [size if isinstance(size, int) else None for size in it.shape]}
                for it in tensors
            ],
            "module": module or None,
            "source": custom.get(SOURCE),
            "aten": custom.get(ATEN),
            "without_autocast": custom.get(WITHOUT_AUTOCAST, False),
        }

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            node, place = value.args if value.target is operator.getitem else (value, 0)
            return {"result": [self._names.get(node, str(node)), place]}  # type: ignore[arg-type]
        if value is None:
            return "none"
        if isinstance(value, list | tuple):
            return {"list": [self._argument(item) for item in value]}
        if isinstance(value, bool):
            return {"bool": value}
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return {"int": value}
        return {"float": repr(float(value))} if isinstance(value, int | float) else {"text": str(value)}


def _dtype(tensor: torch.Tensor) -> str:
    return DTYPES.get(tensor.dtype, str(tensor.dtype))


def _computes(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem


def _behind(results: list[Any]) -> set[fx.Node]:
    pending, found = [node for node in results if isinstance(node, fx.Node)], set()
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _arguments(node: fx.Node) -> tuple[dict[str, Any], dict[str, Any]]:
    """By their names in the schema: those that are given, and those that have their default values."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return {str(place): value for place, value in enumerate(node.args)}, {}
    given: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for place, slot in enumerate(node.target._schema.arguments):
        value = node.args[place] if place < len(node.args) else node.kwargs.get(slot.name, slot.default_value)
        is_usual = value is None or (slot.has_default_value() and value == slot.default_value)
        (defaults if is_usual else given)[slot.name] = value
    return given, defaults


def _only_restrides(node: fx.Node) -> bool:
    """Global pooling ends so for an image whose channels come last."""
    if node.target is not torch.ops.aten.as_strided.default or not isinstance(node.args[0], fx.Node):
        return False

    def layout(tensor: torch.Tensor) -> list[str]:
        steps = [
            f"{size} {stride * (str(size) != '1')}" for size, stride in zip(tensor.shape, tensor.stride())
        ]
        return [*steps, str(tensor.storage_offset())]

    return layout(node.meta["val"]) == layout(node.args[0].meta["val"])
