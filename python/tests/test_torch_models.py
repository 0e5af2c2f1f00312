"""Real architectures, from small configurations, against PyTorch."""

import peft
import pytest
import torch
import transformers as hf
from parity import Pair, own_loss
from torch import nn
from torch.nn import functional as F

VOCABULARY = 61
SIZES = [(3, 7), (2, 12), (4, 5), (3, 7), (2, 9), (3, 16)]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def text(rows, length):
    ids, mask = torch.randint(3, VOCABULARY, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    ids[0, -2:], mask[0, -2:] = 0, 0
    return {"input_ids": ids, "attention_mask": mask}


def causal(rows, length):
    batch = text(rows, length)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def targets(rows, length):
    labels = torch.randint(3, VOCABULARY, (rows, length // 2 + 2))
    labels[-1, -1] = -100
    return {"labels": labels}


def bert():
    model = hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=VOCABULARY, num_labels=3, **SMALL, **NO_DROPOUT)
    )
    return model, lambda rows, length: {**text(rows, length), "labels": torch.randint(3, (rows,))}


def gpt2():
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    config = hf.GPT2Config(
        vocab_size=VOCABULARY, n_positions=32, n_embd=32, n_layer=2, n_head=4, **dropouts, **ends
    )
    return hf.GPT2LMHeadModel(config), causal


def llama_with_lora():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **SMALL))
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])), causal


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config), lambda *size: {**text(*size), **targets(*size)}


def whisper():
    each = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        d_model=32,
        max_source_positions=10,
        max_target_positions=16,
        **sizes,
        **ids,
    )
    model = hf.WhisperForConditionalGeneration(config)
    return model, lambda rows, length: {"input_features": torch.randn(rows, 8, 20), **targets(rows, length)}


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, num_labels=5, **SMALL))
    return model, lambda rows, _: {
        "pixel_values": torch.randn(rows, 3, 16, 16),
        "labels": torch.randint(5, (rows,)),
    }


def resnet():
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type="basic", num_labels=5
    )

    def batch(rows, length):
        return {"pixel_values": torch.randn(rows, 3, 24 + length, 32), "labels": torch.randint(5, (rows,))}

    return hf.ResNetForImageClassification(config), batch


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.deeper = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU()
        )
        self.bottom = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(16, 16, 3, padding=1), nn.LeakyReLU(0.1))
        self.up = nn.ConvTranspose2d(32, 8, 2, stride=2)
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, image):
        fine = self.down(image)
        coarse = self.deeper(fine)
        coarsest = F.interpolate(self.bottom(coarse), scale_factor=2, mode="bilinear")
        return self.head(torch.cat([fine, self.up(torch.cat([coarse, coarsest], 1))], 1))


def unet():
    def batch(rows, length):
        return {
            "image": torch.randn(rows, 3, 4 * length, 12),
            "mask": torch.randint(4, (rows, 4 * length, 12)),
        }

    return UNet(), batch


def segmentation_loss(model, batch):
    return F.cross_entropy(model(batch["image"]), batch["mask"])


def adamw_in_groups(model):
    matrices, others = ([it for it in model.parameters() if (it.ndim > 1) == kind] for kind in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0, "lr": 3e-3}]
    # The gradient of a key's bias is 0 but for rounding, which a smaller epsilon would blow up.
    return torch.optim.AdamW(groups, lr=1e-3, eps=1e-5)


def warm_then_cool(optimizer):
    return hf.get_linear_schedule_with_warmup(optimizer, 2, 12)


@pytest.mark.parametrize("dtype, tolerance", [("fp32", 1e-4), ("bf16", 6e-2)])
@pytest.mark.parametrize("make", [bert, gpt2, llama_with_lora, t5, whisper, vit, resnet, unet])
def test_a_model_trains_as_in_pytorch_which_can_go_on_from_it(make, dtype, tolerance):
    model, batch = make()
    loss = segmentation_loss if make is unet else own_loss
    pair = Pair(model.train(), loss, adamw_in_groups, warm_then_cool, dtype, clip_norm=1.0)
    pair.train([batch(*size) for size in SIZES], tolerance).compare(tolerance)
    assert pair.step.traces == 1
    assert dtype == "fp32" or pair.step.report.half_flops > 0.99
    pair.train([batch(*size) for size in SIZES[:2]], tolerance, in_torch=True)
    pair.train([batch(*size) for size in SIZES[2:4]], tolerance).compare(tolerance)
