"""Checks the writer's table of type constraints against ONNX's own schemas, at every opset."""

import sys
from pathlib import Path

from onnx import defs

HALF = {"fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}


def letters(pattern: str, count: int) -> str:
    stem = pattern.rstrip("*")
    return stem.ljust(count, stem[-1] if pattern.endswith("*") else "-")[:count]


def faults(schema: defs.OpSchema, inputs: str, outputs: str, has_bf16: bool) -> list[str]:
    allowed = {it.type_param_str: it.allowed_type_strs for it in schema.type_constraints}
    slots = [
        *zip(letters(inputs, len(schema.inputs)), schema.inputs),
        *zip(letters(outputs, len(schema.outputs)), schema.outputs),
    ]
    free = {slot.type_str for letter, slot in slots if letter != "-"}
    found = [f"{slot.name} is tied too" for letter, slot in slots if letter == "-" and slot.type_str in free]
    takes = {name: all(half in allowed.get(it, []) for it in free) for name, half in HALF.items()}
    if not takes["fp16"]:
        found.append("it has no fp16")
    if takes["bf16"] != has_bf16:
        found.append(f"bf16 is {'allowed' if takes['bf16'] else 'not allowed'}")
    for pattern, params in [(inputs, schema.inputs), (outputs, schema.outputs)]:
        is_list = bool(params) and params[-1].option == defs.OpSchema.FormalParameterOption.Variadic
        if is_list and not pattern.endswith("*"):
            found.append(f"{params[-1].name} is a list")
    return found


def main() -> None:
    rows = {}
    for line in Path(sys.argv[1]).read_text().splitlines():
        if not line.startswith("#"):
            fp16, bf16, inputs, outputs, *ops = line.split()
            for op in ops:
                for opset in range(int(fp16), defs.onnx_opset_version() + 1):
                    rows[op, opset] = (inputs, outputs, opset >= int(bf16))
    found = [
        f"{op} at opset {opset}: {fault}"
        for (op, opset), row in rows.items()
        for fault in faults(defs.get_schema(op, opset), *row)
    ]
    if found or not rows:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
