"""A tensor-parallel MLP under optimizers with inexact updates: updates.py OPTIMIZER PRECISION RATE [FLAG ...]."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import RANK, WORLD, Exchange
from torch import nn

NAME, DTYPE, RATE = sys.argv[1], {"fp32": torch.float32, "bf16": torch.bfloat16}[sys.argv[2]], float(sys.argv[3])
FLAGS = sys.argv[4:]
WIDTH, VOCABULARY = 96, 50


def shard(rows, columns, axis):
    return nn.Parameter((torch.randn(rows, columns) * 0.05).chunk(WORLD, axis)[RANK].to(DTYPE, copy=True))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH, dtype=DTYPE), nn.RMSNorm(WIDTH, dtype=DTYPE)
        self.head = nn.Linear(WIDTH, VOCABULARY, dtype=DTYPE)
        self.up, self.down = shard(4 * WIDTH, WIDTH, 0), shard(WIDTH, 4 * WIDTH, 1)

    def forward(self, tokens):
        x = self.embed(tokens)
        hidden = F.gelu(F.linear(Exchange.apply(self.norm(x), False), self.up))
        return self.head(x + Exchange.apply(F.linear(hidden, self.down), True))


class Rule(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": RATE})

    def moments(self, weight):
        state, gradient = self.state[weight], weight.grad
        state["step"] = state.get("step", 0) + 1
        state["first"] = 0.9 * state.get("first", 0) + 0.1 * gradient
        state["second"] = 0.99 * state.get("second", 0) + 0.01 * gradient * gradient
        return state["first"] / (1 - 0.9 ** state["step"]), state["second"] / (1 - 0.99 ** state["step"])

    def direction(self, weight):
        first, second = self.moments(weight)
        return first / (second.sqrt() + 1e-8)

    def move(self, weight, update):
        weight.sub_(update, alpha=RATE)

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.move(weight, self.direction(weight) * (1.5 if "long-step" in FLAGS else 1))


class Langevin(Rule):
    """Adds noise that is far more than rounding."""

    def direction(self, weight):
        return super().direction(weight) + torch.randn_like(weight)


class StochasticAdamW(Rule):
    def move(self, weight, update):
        bits = (weight.float() - RATE * update.float()).view(torch.int32)
        # Copies of a weight must round alike, and shards need not.
        seed = self.state[weight]["step"] + (RANK if "own-seed" in FLAGS else 0)
        generator = None if "default-generator" in FLAGS else torch.Generator().manual_seed(seed)
        bits += torch.randint(1 << 16, bits.shape, dtype=torch.int32, generator=generator)
        weight.copy_((bits & -(1 << 16)).view(torch.float32))


class QuantisedAdamW(Rule):
    """Keeps its first moment in bytes, in blocks that a shard cuts differently."""

    def moments(self, weight):
        state = self.state[weight]
        if "codes" in state:
            state["first"] = (state["codes"] * state["unit"]).view_as(weight).to(weight.dtype)
        moments = super().moments(weight)
        if weight.numel() % 256 == 0:
            blocks = state.pop("first").float().view(-1, 256)
            state["unit"] = blocks.abs().amax(1, keepdim=True) / 127
            state["codes"] = (blocks / state["unit"]).round().to(torch.int8)
        return moments


class MuonWithAuxAdam(Rule):
    """Orthogonalises the split matrices in bf16, where each rank's term of their Gram matrix rounds by itself."""

    def direction(self, weight):
        if weight.dim() == 1 or VOCABULARY in weight.shape:
            return super().direction(weight)
        tall = weight.shape[0] > weight.shape[1]
        x = (weight.grad if tall else weight.grad.T).bfloat16()
        for turn in range(3):
            gram = Exchange.apply(x.T @ x, True)
            size = 1 if turn else gram.float().trace().item()
            x = (1.5 * x - 0.5 * x @ gram / size) / size**0.5
        return (x if tall else x.T).to(weight.dtype)


def main():
    if WORLD > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Model()
    rules = {rule.__name__: rule for rule in Rule.__subclasses__()}
    optimizer = rules[NAME](model.parameters())
    for step in range(4):
        data = torch.randint(VOCABULARY, (4, 13), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        F.cross_entropy(model(data[:, :-1]).float().flatten(0, 1), data[:, 1:].flatten()).backward()
        optimizer.step()


main()
