"""Exports a model with its loss, once for all the sizes that take the same path through its code."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .. import _native
from .._native import Error
from ._batch import Batch
from ._effects import Snapshot, check_nothing_is_carried
from ._graph import ATEN, Graph
from ._survey import Survey
from ._watch import Watch, refusal, refuse_custom_gradients, source_of

# Export changes the state of torch for the whole process.
_LOCK = threading.RLock()


class _Again(Exception):
    """The export has been spent on a trial."""


class Trace:
    """The graph, and the sizes that it holds for. With `evaluates`, every module is in eval mode."""

    def __init__(
        self, survey: Survey, batch: Batch, evaluates: bool = False, marks_float: bool = False
    ) -> None:
        results: list[str] = []
        is_checked = False

        def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            nonlocal is_checked
            before, watch = Snapshot(survey), Watch(marks_float, tensors)

            def once() -> dict[str, torch.Tensor]:
                return _results(
                    survey.loss(survey.model, batch.with_tensors(dict(zip(batch.tensors, tensors))))
                )

            try:
                with watch.tracing():
                    returned = once()
                    if (changed := before.write_buffers()) and not is_checked:
                        is_checked = True
                        check_nothing_is_carried(survey, changed, watch, once)
                        raise _Again
            except GuardOnDataDependentSymNode as error:
                # If export saw it, it would print the graph so far.
                raise _refusal_of(error) from error
            finally:
                before.restore()
            refuse_custom_gradients(returned["loss"])
            results[:] = returned
            return tuple(returned.values())

        root = _Root([survey.modules[path] for path in survey.roots], run)
        with _LOCK, _quiet(), _eval_mode(survey, evaluates), torch.inference_mode(False), torch.enable_grad():
            exported = _export(root, batch)
        self.graph = Graph(exported, root, survey, list(batch.tensors), results)
        self._unread = batch.unread
        self.batch_facts = batch.facts_without(self._unread)
        self._shapes = batch.shapes
        inputs = set(exported.graph_signature.user_inputs)
        fakes = [
            node.meta["val"] for node in exported.graph.find_nodes(op="placeholder") if node.name in inputs
        ]
        symbols = [size for fake in fakes for size in fake.shape if isinstance(size, torch.SymInt)]
        self._solver = symbols[0].node.shape_env if symbols else None
        self._guards = self._solver and self._solver.produce_guards_expression(fakes, ignore_static=False)
        self._fits_shapes = functools.lru_cache(maxsize=1024)(self._fits)

    def fits(self, batch: Batch) -> bool:
        is_alike = list(batch.facts_without(self._unread).items()) == list(self.batch_facts.items())
        return is_alike and self._fits_shapes(batch.shapes)

    def _fits(self, shapes: tuple[torch.Size, ...]) -> bool:
        if not self._solver or not self._guards:
            return shapes == self._shapes
        return self._solver.evaluate_guards_expression(
            self._guards, [torch.empty(it, device="meta") for it in shapes]
        )


class _Root(nn.Module):
    """The model and the modules that the loss function refers to, as one that takes plain tensors."""

    def __init__(self, parts: list[nn.Module], run: Callable[..., Any]) -> None:
        super().__init__()
        self.parts, self.run = nn.ModuleList(parts), run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(*tensors)


def _results(returned: Any) -> dict[str, torch.Tensor]:
    results = returned if isinstance(returned, Mapping) else {"loss": returned}
    loss = results.get("loss")
    if not isinstance(loss, torch.Tensor) or not loss.is_floating_point() or loss.numel() != 1:
        what = (
            f"{loss.dtype} with {loss.ndim} axes" if isinstance(loss, torch.Tensor) else type(loss).__name__
        )
        fix = "a Hugging Face model needs `labels` in the batch" if loss is None else "take its mean"
        raise Error(
            f"the loss is {what}, and must be one floating number, or a dict with that as `loss`; {fix}"
        )
    if name := next(
        (name for name, it in results.items() if isinstance(it, torch.SymFloat | torch.SymInt)), None
    ):
        raise Error(f"the result `{name}` is a Python number, and must be a tensor; leave out `.item()`")
    others = {str(name): it for name, it in results.items() if isinstance(it, torch.Tensor)}
    return {"loss": loss, **others}


def _export(root: _Root, batch: Batch) -> ExportedProgram:
    """With all sizes open if the code allows; else with the size of images fixed, or with every size."""
    tensors = batch.tensors.values()
    but_images = tuple(1 if it.is_floating_point() and it.ndim > 2 else it.ndim for it in tensors)
    choices = list(dict.fromkeys([tuple(it.ndim for it in tensors), but_images, (0,) * len(tensors)]))
    while True:
        try:
            return _export_with(root, batch, choices[0])
        except _Again:
            pass
        except Error:
            raise
        except Exception as error:
            del choices[0]
            if not choices:
                raise _refusal_of(error) from error


def _refusal_of(error: Exception) -> Error:
    source = source_of(reversed(list(traceback.walk_tb(error.__traceback__))))
    if isinstance(error, GuardOnDataDependentSymNode):
        fix = "use `torch.where` or a mask; in a Hugging Face model, set `layerdrop` to 0 and `problem_type`"
        return refusal(f"the code takes a path that depends on the values in a tensor; {fix}", source)
    first = next(iter(str(error).strip().splitlines()), "")
    return refusal(f"`torch.export` cannot trace the model: {type(error).__name__}: {first}", source)


def _export_with(root: _Root, batch: Batch, counts: tuple[int, ...]) -> ExportedProgram:
    """So many of the first axes of each tensor are open."""
    # Export would take two inputs that are one tensor, as `labels` often is, for the same in every batch.
    examples = tuple(
        it.detach().clone(memory_format=torch.contiguous_format) for it in batch.tensors.values()
    )
    sizes = tuple(
        {axis: Dim.AUTO for axis in range(count) if example.shape[axis] > 1}
        for example, count in zip(examples, counts)
    )
    exported = torch.export.export(
        root, examples, dynamic_shapes=(sizes,) if examples else None, strict=False
    )
    for node in exported.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            node.meta["custom"] = {**node.meta.get("custom", {}), ATEN: node.target.overloadpacket.__name__}
    return exported.run_decompositions(_decompositions())


def _decompositions() -> dict[Any, Any]:
    """Core ATen's, and any other that PyTorch has for an operator that we do not translate."""
    ours = set(_native.torch_operators())
    others = {op: rule for op, rule in torch._decomp.decomposition_table.items() if _is_worth_decomposing(op)}
    table = {**others, **torch.export.default_decompositions().materialize()}
    return {op: rule for op, rule in table.items() if str(op) not in ours}


def _is_worth_decomposing(op: Any) -> bool:
    is_functional = (
        isinstance(op, torch._ops.OpOverload) and op.namespace == "aten" and not op._schema.is_mutable
    )
    return is_functional and not op.name().startswith(("aten::sym_", "aten::as_strided", "aten::_assert"))


@contextlib.contextmanager
def _eval_mode(survey: Survey, evaluates: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in survey.modules.values()]
    try:
        if evaluates:
            survey.model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export warns of, and on a failure prints, things that only make sense to someone who has called it."""
    names = ("torch.fx.experimental.symbolic_shapes", "torch._export.non_strict_utils")
    levels = {log: log.level for log in map(logging.getLogger, names)}
    try:
        for log in levels:
            log.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.(_?export|fx|_subclasses)|contextlib|copyreg")
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
