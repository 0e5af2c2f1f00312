"""Runs the Python in the manual."""

import re
import runpy
import string

import pytest
import transformers as hf
from parity import ROOT


def tiny_distilbert(folder):
    """A folder of the model's name stands in for the download."""
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    vocabulary = {
        token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters])
    }
    config = hf.DistilBertConfig(vocab_size=len(vocabulary), dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    hf.DistilBertModel(config).save_pretrained(folder)
    hf.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)


@pytest.mark.parametrize(
    "page, written",
    [
        ("README.md", []),
        ("docs/python.md", ["half.json", "run.safetensors", "tuned.onnx", "policy.json", "audit.html"]),
        ("docs/fine-tuning.md", ["tuned/model.safetensors", "adapter/adapter_model.safetensors"]),
        ("docs/nan.md", []),
    ],
)
def test_the_code_of_a_page_runs(page, written, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("ir-examples", "data", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    tiny_distilbert(tmp_path / "distilbert/distilbert-base-uncased")
    (tmp_path / "page.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    )
    runpy.run_path(str(tmp_path / "page.py"))
    assert capsys.readouterr().out and all((tmp_path / name).exists() for name in written)
