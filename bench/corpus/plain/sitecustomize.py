"""Saves the gradients that a plain run clips and steps with. It uses none of shardcheck."""

import atexit
import functools
import os

import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

seen = {"before the clip": [], "at the step": []}


def keep(moment, weights):
    for gradient in (weight.grad for weight in weights if weight.grad is not None):
        whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
        seen[moment].append(whole.detach().to(torch.float64, copy=True).flatten())


def clip(original, weights, *args, **kwargs):
    weights = list(weights)
    keep("before the clip", weights)
    return original(weights, *args, **kwargs)


def step(optimizer, args, kwargs):
    def keep_all():
        keep("at the step", (weight for group in optimizer.param_groups for weight in group["params"]))

    if not hasattr(optimizer, "optimizer") and not kwargs.get("closure"):
        keep_all()
    elif closure := kwargs.get("closure"):
        kwargs["closure"] = lambda: (closure(), keep_all())[0]


def attention(
    query, key, value, attn_mask=None, dropout_p=0.0, *args, original=F.scaled_dot_product_attention, **kwargs
):
    return original(query, key, value, attn_mask, 0.0, *args, **kwargs)


if os.environ["CORPUS_PROOF"] == "fp64":
    torch.set_default_dtype(torch.float64)
if os.environ.get("CORPUS_NO_DROPOUT"):
    F.dropout, F.scaled_dot_product_attention = lambda x, *args, **kwargs: x, attention
for name in ("clip_grad_norm_", "clip_grads_with_norm_"):
    setattr(torch.nn.utils, name, functools.partial(clip, getattr(torch.nn.utils, name)))
register_optimizer_step_pre_hook(step)
atexit.register(lambda: torch.save(seen, os.path.join(os.environ["CORPUS_GRADIENTS"], f"{os.getpid()}.gradients")))
