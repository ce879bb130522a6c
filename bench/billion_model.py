"""A Llama-shaped model of 1.1 billion bf16 parameters, with hand-written tensor parallelism. It times its steps."""

import argparse
import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

flags = argparse.ArgumentParser(description=__doc__)
for name, value in {"layers": 22, "width": 2048, "vocabulary": 32000, "rows": 8, "length": 2048, "steps": 10}.items():
    flags.add_argument(f"--{name}", type=int, default=value)
flags.add_argument("--fault-layer", type=int, default=-1, help="this layer's MLP does not sum its input's gradient")
flags.add_argument("--leak-layer", type=int, default=-1, help="this layer's attention sees one token ahead")
ARGS = flags.parse_args()
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEAD, HEADS_A_KEY = 64, 4


class Sum(torch.autograd.Function):
    """Sums over the ranks, in forward or else in backward."""

    @staticmethod
    def reduced(values, wanted):
        if wanted and WORLD > 1:
            dist.all_reduce(values := values.clone())
        return values

    @staticmethod
    def forward(context, values, in_forward):
        context.in_forward = in_forward
        return Sum.reduced(values.view_as(values), in_forward)

    @staticmethod
    def backward(context, gradient):
        return Sum.reduced(gradient, not context.in_forward), None


def weight(rows, columns, split_axis=None):
    whole = torch.randn(rows, columns, device=DEVICE).mul_(0.02).bfloat16()
    return nn.Parameter(whole if split_axis is None else whole.chunk(WORLD, split_axis)[RANK].contiguous().clone())


class Linear(nn.Module):
    def __init__(self, inputs, outputs, split_axis=None):
        super().__init__()
        self.weight, self.sums = weight(outputs, inputs, split_axis), split_axis == 1

    def forward(self, x):
        y = functional.linear(x, self.weight)
        return Sum.apply(y, True) if self.sums else y


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v = (Linear(width, width // share, 0) for share in (1, HEADS_A_KEY, HEADS_A_KEY))
        self.out = Linear(width, width, 1)
        self.mask = None

    def forward(self, x):
        x = Sum.apply(x, False)
        q, k, v = (part(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.mask is None, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width, faulty):
        super().__init__()
        inner, self.faulty = width * 11 // 4, faulty
        self.gate, self.up, self.down = Linear(width, inner, 0), Linear(width, inner, 0), Linear(inner, width, 1)

    def forward(self, x):
        x = x if self.faulty else Sum.apply(x, False)
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, width, faulty):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width, 1e-5), Attention(width)
        self.mlp_norm, self.mlp = nn.RMSNorm(width, 1e-5), Mlp(width, faulty)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(weight(ARGS.vocabulary, ARGS.width), freeze=False)
        self.layers = nn.Sequential(*(Layer(ARGS.width, i == ARGS.fault_layer) for i in range(ARGS.layers)))
        self.norm, self.head = nn.RMSNorm(ARGS.width, 1e-5), Linear(ARGS.width, ARGS.vocabulary)

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embedding(tokens))))


def join_ranks():
    if DEVICE == "cuda" and torch.cuda.device_count() < WORLD:  # NCCL lets ranks share a GPU only across "hosts"
        os.environ |= {"NCCL_HOSTID": f"rank{RANK}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    elif DEVICE == "cuda":
        torch.cuda.set_device(RANK)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")


def gpu_bytes():
    """The peak of PyTorch's tensors, and all else that the device holds outside its allocator."""
    if DEVICE == "cpu":
        return 0
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()


def main():
    if WORLD > 1:
        join_ranks()
    torch.manual_seed(0)
    model = Model().to(DEVICE, torch.bfloat16)
    if ARGS.leak_layer >= 0:
        mask = torch.ones(ARGS.length, ARGS.length, dtype=torch.bool, device=DEVICE).tril(1)
        model.layers[ARGS.leak_layer].attention.mask = mask
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    data = torch.Generator().manual_seed(1)
    for step in range(1, ARGS.steps + 1):
        started = time.perf_counter()
        tokens = torch.randint(ARGS.vocabulary, (ARGS.rows, ARGS.length + 1), generator=data).to(DEVICE)
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report = {"step": step, "loss": loss.item(), "seconds": time.perf_counter() - started, "bytes": gpu_bytes()}
        if RANK == 0:
            print(json.dumps(report), flush=True)


main()
