"""The engine's model in plain PyTorch: the oracle of its tests, and the peer of its benchmark."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    normalization: str = "LayerNorm"
    positions: str = "learned_absolute"
    linear_attention: bool = False
    label_smoothing: float = 0.0


def linear(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def norm(model, weights, name, x):
    if model.normalization == "None":
        return x
    if model.normalization == "RMSNorm":
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-5)


def attend(model, fused):
    batch, length, _ = fused.shape
    query, key, value = fused.view(batch, length, model.heads, 3, -1).permute(3, 0, 2, 1, 4)
    if model.linear_attention:
        scores = (query @ key.mT / math.sqrt(query.shape[-1])).tril()
        mixed = scores @ value / torch.arange(1, length + 1)[:, None]
    elif model.positions == "alibi":
        slopes = 2 ** (-8 * torch.arange(1, model.heads + 1, dtype=fused.dtype) / model.heads)
        ahead = torch.arange(length) - torch.arange(length)[:, None]
        bias = (slopes[:, None, None] * ahead).masked_fill(ahead > 0, -math.inf)
        mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return mixed.transpose(1, 2).reshape(batch, length, -1)


def loss(model, weights, tokens, labels):
    table = weights["embedding.word_embeddings.weight"]
    x = F.embedding(tokens, table)
    if model.positions == "learned_absolute":
        x = x + weights["embedding.position_embeddings.weight"][: tokens.shape[1]]
    for index in range(model.layers):
        layer = f"decoder.layers.{index}"
        y = linear(weights, f"{layer}.self_attention.linear_qkv", norm(model, weights, f"{layer}.input_layernorm", x))
        x = x + linear(weights, f"{layer}.self_attention.linear_proj", attend(model, y))
        y = linear(weights, f"{layer}.mlp.linear_fc1", norm(model, weights, f"{layer}.pre_mlp_layernorm", x))
        x = x + linear(weights, f"{layer}.mlp.linear_fc2", F.gelu(y, approximate="tanh"))
    logits = F.linear(norm(model, weights, "decoder.final_layernorm", x), weights.get("output_layer.weight", table))
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=model.label_smoothing)


def decay_groups(weights, weight_decay):
    return [
        {"params": [w for w in weights.values() if w.dim() == 2], "weight_decay": weight_decay},
        {"params": [w for w in weights.values() if w.dim() == 1], "weight_decay": 0.0},
    ]
