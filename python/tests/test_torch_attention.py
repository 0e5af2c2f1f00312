"""Attention that is long enough to be fused, in the ways that PyTorch models spell it."""

import resource
from pathlib import Path

import pytest
import torch
import transformers as hf
from parity import Pair, own_loss, sgd
from test_torch_models import NO_DROPOUT, SMALL, VOCABULARY, causal, t5
from torch import nn
from torch.nn import functional as F

import halfpass.torch as hpt

LONG = 3000
SIZES = {**SMALL, "num_hidden_layers": 1, "vocab_size": VOCABULARY, "max_position_embeddings": LONG}


def llama(kind="sdpa"):
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, attn_implementation=kind, **SIZES))


def eager_llama():
    return llama("eager")


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT))


def gpt2():
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"n_positions": LONG, "n_embd": 32, "n_layer": 1, "n_head": 4, "vocab_size": VOCABULARY}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **dropouts))


class OneLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(VOCABULARY, 32), nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.attend(self.words(input_ids), attention_mask == 0) @ self.words.weight.T
        return hf.modeling_outputs.MaskedLMOutput(F.cross_entropy(logits.flatten(0, 1), labels.flatten()))

    def attend(self, x, padding):
        return self.mix(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    def heads(self, x):
        parts = F.linear(x, self.mix.in_proj_weight, self.mix.in_proj_bias).chunk(3, -1)
        return [it.unflatten(-1, (4, 8)).transpose(1, 2) for it in parts]


class ByHand(OneLayer):
    def attend(self, x, padding):
        (q, k, v), length = self.heads(x), x.shape[1]
        scores = (q @ k.mT / 8**0.5).masked_fill(torch.ones(length, length).tril() == 0, -torch.inf)
        return self.mix.out_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Causal(OneLayer):
    def attend(self, x, padding):
        mixed = F.scaled_dot_product_attention(*self.heads(x), is_causal=True)
        return self.mix.out_proj(mixed.transpose(1, 2).flatten(2))


MODELS = [llama, eager_llama, bert, gpt2, OneLayer, ByHand, Causal]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize("make", MODELS)
def test_it_trains_as_in_pytorch_and_stores_no_scores(make):
    pair = Pair(make().train(), own_loss).train([causal(2, 45), causal(2, 131)]).compare(1e-4)
    before = resident_bytes()
    assert pair.step(causal(2, LONG)).loss > 0
    scores = 2 * 4 * LONG * LONG * 4
    assert resident_bytes() - before < scores / 2


def test_a_learnt_bias_gets_its_gradient():
    model, batch = t5()
    Pair(model.train(), own_loss).train([batch(2, 70), batch(2, 90)]).compare(1e-4)


def test_recompute_changes_no_loss():
    def losses(recompute):
        torch.manual_seed(0)
        model = hf.BertForMaskedLM(hf.BertConfig(**SIZES | {"num_hidden_layers": 4})).train()
        step = hpt.compile(model, sgd(model), own_loss, dtype="bf16", recompute=recompute)
        return [step(causal(2, 40)).loss for _ in range(3)]

    assert losses(True) == losses(False)
