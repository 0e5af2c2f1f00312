"""Checks the table of type constraints against the schemas of ONNX and onnxruntime, at every opset."""

import sys
from pathlib import Path
from typing import NamedTuple

from onnx import defs
from onnxruntime.capi import _pybind_state as onnxruntime

HALF = {"fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}
ALWAYS = {"B": ["tensor(bool)"], "I": ["tensor(int64)"]}
CONTRIBUTED = {
    f"{it.domain}.{it.name}".lstrip("."): it
    for it in onnxruntime.get_all_operator_schema()
    if it.domain == "com.microsoft" or (it.domain == "" and it.since_version == 1)
}


class Parameter(NamedTuple):
    name: str
    type: str
    is_list: bool


def schema(op: str, opset: int) -> tuple[list[Parameter], list[Parameter], dict[str, list[str]]]:
    found = defs.get_schema(op, opset) if defs.has(op, opset) else CONTRIBUTED[op]

    def described(it) -> Parameter:
        ty = it.type_str if hasattr(it, "type_str") else it.typeStr
        return Parameter(it.name, ty, it.option.name == "Variadic")

    allowed = {it.type_param_str: list(it.allowed_type_strs) for it in found.type_constraints}
    return [*map(described, found.inputs)], [*map(described, found.outputs)], allowed


def letters(pattern: str, count: int) -> str:
    stem = pattern.rstrip("*")
    return stem.ljust(count, stem[-1] if pattern.endswith("*") else "-")[:count]


def faults(op: str, opset: int, bf16: str, inputs: str, outputs: str) -> list[str]:
    ins, outs, allowed = schema(op, opset)
    slots = [*zip(letters(inputs, len(ins)), ins), *zip(letters(outputs, len(outs)), outs)]
    found = [
        f"{slot.name} is not always {letter}"
        for letter, slot in slots
        if letter in ALWAYS and allowed.get(slot.type, [slot.type]) != ALWAYS[letter]
    ]
    if bf16 == "keep":
        return found
    free = {slot.type for letter, slot in slots if letter in "TFA"}
    found += [f"{slot.name} is tied too" for letter, slot in slots if letter == "-" and slot.type in free]
    takes = {name: all(half in allowed.get(it, []) for it in free) for name, half in HALF.items()}
    if not takes["fp16"]:
        found.append("it has no fp16")
    if takes["bf16"] != (bf16 != "no" and opset >= int(bf16)) and (defs.has(op, opset) or opset >= 13):
        found.append(f"bf16 is {'allowed' if takes['bf16'] else 'not allowed'}")
    for pattern, params in [(inputs, ins), (outputs, outs)]:
        if params and params[-1].is_list and not pattern.endswith("*"):
            found.append(f"{params[-1].name} is a list")
    return found


def main() -> None:
    rows = {}
    for line in Path(sys.argv[1]).read_text().splitlines():
        if not line.startswith("#"):
            first, bf16, inputs, outputs, *ops = line.split()
            for op in ops:
                for opset in range(int(first), defs.onnx_opset_version() + 1):
                    rows[op, opset] = (bf16, inputs, outputs)
    found = [
        f"{op} at opset {opset}: {it}" for (op, opset), row in rows.items() for it in faults(op, opset, *row)
    ]
    if found or not rows:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
