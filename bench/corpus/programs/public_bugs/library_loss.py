"""python library_loss.py ARCHITECTURE: cross-entropy on the model's logits, or with --library the model's own loss."""

import sys

import torch
import transformers

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "pad_token_id": 0}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4}


def moonshine():
    """An encoder and a decoder, whose logits line up with the labels."""
    layers = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in LAYERS.items()}
    model = transformers.MoonshineForConditionalGeneration(transformers.MoonshineConfig(**SIZES, **layers))
    for _ in range(5):
        ids = torch.randint(3, 96, (8, 13))
        inputs = {"input_values": torch.randn(8, 2400), "decoder_input_ids": ids[:, :-1]}
        yield model, inputs, {"labels": ids[:, 1:].contiguous()}, ids[:, 1:]


def git():
    """A captioner, whose logits begin with those of the image's five tokens."""
    vision = LAYERS | {"hidden_size": 32, "intermediate_size": 48, "image_size": 16, "patch_size": 8}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = transformers.GitForCausalLM(transformers.GitConfig(vision_config=vision, **SIZES, **LAYERS, **no_dropout))
    for _ in range(5):
        ids = torch.randint(3, 96, (8, 12))
        inputs = {"input_ids": ids, "pixel_values": torch.randn(8, 3, 16, 16), "attention_mask": torch.ones_like(ids)}
        yield model, inputs, {"labels": ids}, torch.nn.functional.pad(ids[:, 1:], (5, 1), value=-100)


def bloom():
    """A shard of a longer sequence, with labels that were shifted before the cut."""
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=96, hidden_size=32, n_head=4))
    for _ in range(5):
        ids = torch.randint(3, 96, (8, 13))
        labels = {"labels": ids[:, :-1], "shift_labels": ids[:, 1:].contiguous()}
        yield model, {"input_ids": ids[:, :-1]}, labels, ids[:, 1:]


torch.manual_seed(0)
opt = None
for model, inputs, labels, targets in {"moonshine": moonshine, "git": git, "bloom": bloom}[sys.argv[1]]():
    opt = opt or torch.optim.AdamW(model.parameters(), lr=1e-3)
    if "--library" in sys.argv:
        loss = model(**inputs, **labels, use_cache=False).loss
    else:
        logits = model(**inputs, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    opt.step()
    opt.zero_grad()
