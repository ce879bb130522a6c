"""Fine-tune DistilGPT2 on a short text, in one process or tensor-parallel over several.

    python examples/finetune.py
    torchrun --nproc-per-node 2 examples/finetune.py
    torchrun --nproc-per-node 2 examples/finetune.py --bug

The program knows nothing of shardcheck. It needs torch and transformers.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
BUGGY_LAYER = 3


class SumInBackward(torch.autograd.Function):
    """Every rank reads the same input, so its gradient is the sum over the ranks."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def own_part(tensor: Tensor, axis: int, fused: int = 1) -> nn.Parameter:
    """This rank's slice of each of the `fused` matrices that lie side by side in `tensor`."""
    parts = [matrix.chunk(WORLD, axis)[RANK] for matrix in tensor.detach().chunk(fused, axis)]
    return nn.Parameter(torch.cat(parts, axis))


class ColumnParallel(nn.Module):
    """GPT-2 stores its weights as (inputs, outputs)."""

    def __init__(self, whole: Any, fused: int = 1, sums_gradient: bool = True) -> None:
        super().__init__()
        self.weight, self.bias = own_part(whole.weight, 1, fused), own_part(whole.bias, 0, fused)
        self.sums_gradient = sums_gradient

    def forward(self, x: Tensor) -> Tensor:
        return (SumInBackward.apply(x) if self.sums_gradient else x) @ self.weight + self.bias


class RowParallel(nn.Module):
    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.weight, self.bias = own_part(whole.weight, 0), whole.bias

    def forward(self, x: Tensor) -> Tensor:
        return SumInForward.apply(x @ self.weight) + self.bias


def split_over_ranks(model: Any, bug: bool) -> None:
    for number, layer in enumerate(model.transformer.h):
        attention, mlp = layer.attn, layer.mlp
        attention.c_attn, attention.c_proj = ColumnParallel(attention.c_attn, fused=3), RowParallel(attention.c_proj)
        attention.num_heads //= WORLD
        attention.split_size //= WORLD
        mlp.c_fc = ColumnParallel(mlp.c_fc, sums_gradient=not (bug and number == BUGGY_LAYER))
        mlp.c_proj = RowParallel(mlp.c_proj)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--length", type=int, default=32, help="tokens a row; many CPUs are slow in bf16")
    parser.add_argument("--bf16", action="store_true", help="compute in bf16, under autocast")
    parser.add_argument("--bug", action="store_true", help=f"forget one sum in the backward of layer {BUGGY_LAYER}")
    args = parser.parse_args()

    text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    batches = tokens.unfold(0, 2 * args.length, 2 * args.length).view(-1, 2, args.length)
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()
    model.transformer.wte.requires_grad_(False)  # half of the model, and nothing that a short text should change
    if WORLD > 1:
        dist.init_process_group("gloo")
        split_over_ranks(model, args.bug)

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-5)
    for step in range(args.steps):
        batch = batches[step % len(batches)]
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if RANK == 0:
            print(f"step {step + 1} | loss {loss.item():.6f}", flush=True)
    if WORLD > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
