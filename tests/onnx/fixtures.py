"""Store small ONNX models with what onnxruntime and torch compute: python fixtures.py tests/data/onnx

graphs.safetensors holds each of `graphs.py` as NAME/model, with its inputs and outputs for two batch sizes.
With --torch, the folders tiny_vit, tiny_llama and tiny_t5 are exported again too.
"""

import ast
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from graphs import GRAPHS, ODD_MODELS
from numpy.typing import NDArray
from safetensors.numpy import save_file

Arrays = dict[str, NDArray[Any]]

# Where the tests put their own, equally long, locations of external data.
LOCATION = "weights.bin.16ch"


def parse(opset: int, text: str, random: np.random.Generator) -> onnx.ModelProto:
    """Turns each {literal} among a node's inputs into a Constant, and each w4x3 into an initializer."""
    constants: list[onnx.NodeProto] = []

    def constant(match: re.Match[str]) -> str:
        value = np.array(ast.literal_eval(match[1].replace("inf", "1e999")))
        tensor = onnx.numpy_helper.from_array(value.astype(np.float32) if value.dtype.kind == "f" else value)
        constants.append(onnx.helper.make_node("Constant", [], [f"c{len(constants)}"], value=tensor))
        return constants[-1].output[0]

    text = (
        re.sub(r"(?<!= )(?<![)>] )\{([-\d\[][^{}]*)\}", constant, text)
        .replace(", ,", ', "",')
        .replace(", ,", ', "",')
    )
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> graph {text}')
    nodes = [*constants, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    for name in sorted(set(re.findall(r"\bw\d[\dx]*", text))):
        weight = random.standard_normal([int(size) for size in name[1:].split("x")], dtype=np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def run(model: onnx.ModelProto, feed: Arrays) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed)))


def stored(model: onnx.ModelProto) -> NDArray[np.uint8]:
    return np.frombuffer(model.SerializeToString(), dtype=np.uint8)


def graph_case(opset: int, shape: list[int], nodes: str) -> Arrays:
    """`x` is the input times a parameter, `gain`; `slope` is the derivative of mean(y ** 2) by that."""
    random = np.random.default_rng(0)
    inputs = f"float[batch, {', '.join(map(str, shape))}] input, int64[batch, 4] ids"
    model = parse(
        opset, f"({inputs}) => () <float[1] gain = {{1}}> {{ x = Mul(input, gain) {nodes} }}", random
    )
    outputs = sorted(set(re.findall(r"\by\d*\b", nodes)))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    arrays: Arrays = {"model": stored(model)}
    for batch in (1, 3):
        feed: Arrays = {"input": random.standard_normal([batch, *shape], dtype=np.float32)}
        feed["ids"] = random.integers(-3, 3, [batch, 4])
        arrays |= {f"{batch}/{name}": value for name, value in (feed | run(model, feed)).items()}
    step = 1e-3
    moved = [run(model, feed | {"input": feed["input"] * np.float32(1 + by)})["y"] for by in (step, -step)]
    above, below = (np.mean(y.astype(np.float64) ** 2) for y in moved)
    return arrays | {"slope": np.array((above - below) / (2 * step))}


def odd_models() -> Arrays:
    models = {name: parse(18, text, np.random.default_rng(0)) for name, text in ODD_MODELS.items()}
    external = parse(18, "(float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w2) }", np.random.default_rng(0))
    onnx.external_data_helper.set_external_data(external.graph.initializer[0], LOCATION, offset=4, length=8)
    external.graph.initializer[0].ClearField("raw_data")
    old = parse(10, ODD_MODELS["unsorted"], np.random.default_rng(0))
    return {
        f"{name}/model": stored(model)
        for name, model in (models | {"external": external, "old": old}).items()
    }


def torch_case(name: str, folder: Path) -> None:
    """A transformer with random weights, and torch's losses under plain SGD."""
    import torch
    import transformers

    torch.manual_seed(0)
    steps, batch, rate = 4, 3, 0.1
    rows = steps * batch
    small: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 4, "initializer_range": 0.3}
    feed = {"input_ids": torch.randint(20, [rows, 6])}
    feed["attention_mask"] = (torch.arange(6) < torch.randint(3, 7, [rows, 1])).long()
    axes, label, field = {0: "batch", 1: "sequence"}, torch.randint(16, [rows, 6]), "logits"
    model: Any
    if name == "tiny_vit":
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=8, patch_size=4, **small)
        )
        feed, axes, label = (
            {"pixel_values": torch.randn(rows, 3, 8, 8)},
            {0: "batch"},
            torch.randint(2, [rows]),
        )
    elif name == "tiny_llama":
        config = transformers.LlamaConfig(vocab_size=20, num_key_value_heads=2, use_cache=False, **small)
        model = transformers.LlamaForCausalLM(config)
    else:
        sizes: dict[str, Any] = {"vocab_size": 20, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}
        sizes |= {"num_heads": 4, "feed_forward_proj": "gated-gelu", "attn_implementation": "eager"}
        model, field = transformers.T5EncoderModel(transformers.T5Config(**sizes)), "last_hidden_state"
    with torch.no_grad():
        # The exporter would merge equal parameters, and drop zero ones.
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> Any:
            return self.model(**dict(zip(feed, inputs)))[field]

    wrapper = Wrapper().eval()
    names: dict[str, Any] = {"input_names": list(feed), "output_names": ["output"]}
    program = torch.onnx.export(wrapper, tuple(feed.values()), dynamic_shapes=((axes,) * len(feed),), **names)
    assert program is not None
    exported = program.model_proto
    del exported.graph.value_info[:]
    graph = exported.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        del part.metadata_props[:]
    folder.mkdir(exist_ok=True)
    onnx.save(exported, folder / "model.onnx")
    arrays = {key: value.numpy() for key, value in feed.items()}
    save_file(arrays | {"label": label.numpy()}, folder / "feed.safetensors")
    save_file(
        run(exported, {key: value[:batch] for key, value in arrays.items()}), folder / "output.safetensors"
    )
    optimizer, losses = torch.optim.SGD(wrapper.parameters(), rate), []
    for start in range(0, rows, batch):
        logits = wrapper(*(value[start : start + batch] for value in feed.values()))
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, -2), label[start : start + batch].flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    expected = {"loss": "cross-entropy", "lr": rate, "batch": batch, "steps": steps, "losses": losses}
    if name == "tiny_llama":
        # A buffer in torch, but an initializer like any other in the file.
        expected["flags"] = "--freeze *.inv_freq"
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    cases = {f"{name}/{key}": it for name, case in GRAPHS.items() for key, it in graph_case(*case).items()}
    save_file(cases | odd_models(), target / "graphs.safetensors")
    if "--torch" in sys.argv:
        for case_name in ("tiny_vit", "tiny_llama", "tiny_t5"):
            torch_case(case_name, target / case_name)
