"""Small programs in idioms that tests/support/programs does not use: program.py IDIOM PRECISION [VARIANT...]."""

import json
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import RANK, WORLD, Exchange
from torch import nn

IDIOM, DTYPE, VARIANTS = sys.argv[1], {"fp32": torch.float32, "bf16": torch.bfloat16}[sys.argv[2]], sys.argv[3:]
WIDTH, VOCABULARY, ROWS, LENGTH = 32, 50, 4, 600 if IDIOM == "noisy" else 12


def own(tensor, axis=0):
    return nn.Parameter(tensor.detach().chunk(WORLD, axis)[RANK].clone())


def tokens(step):
    seed = step + 100 * ("other-data" in VARIANTS)
    data = torch.randint(VOCABULARY, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    return data[:, :-1].contiguous(), data[:, 1:].contiguous()


def entropy(logits, labels):
    if "noise" in VARIANTS:
        logits = logits + torch.randn_like(logits)
    losses = -logits.float().log_softmax(-1).gather(-1, labels[..., None])
    return losses.sum() if "summed-loss" in VARIANTS else losses.mean()


class Bare(nn.Module):
    """One module, whose weights are plain attributes. A split run keeps them transposed."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.gain = nn.Parameter(torch.ones(WIDTH))
        up, down = torch.randn(2 * WIDTH, WIDTH) * 0.2, torch.randn(WIDTH, 2 * WIDTH) * 0.2
        self.w1 = own(up.T.contiguous(), 1) if WORLD > 1 else nn.Parameter(up)
        self.b1 = own(torch.zeros(2 * WIDTH))
        self.w2, self.b2 = own(down, 1), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        x = self.table[x]
        h = Exchange.apply(F.layer_norm(x, (WIDTH,), self.gain), False)
        h = F.relu(h @ (self.w1 if WORLD > 1 else self.w1.T) + self.b1)
        bias = self.b2 * (WORLD if "fault" in VARIANTS else 1)
        return (x + Exchange.apply(h @ self.w2.T, True) + bias) @ self.table.T * 0.1


class Stacked(nn.Module):
    """Experts in one tensor of three axes, with zero biases and a learned scale for each."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0), nn.Linear(WIDTH, VOCABULARY)
        self.weights = own(torch.randn(4, WIDTH, WIDTH) * 0.2)
        self.biases, self.scales = own(torch.zeros(4, WIDTH)), own(torch.ones(4))

    def forward(self, x):
        x = self.embed(x)
        h = x if "fault" in VARIANTS else Exchange.apply(x, False)
        h = torch.tanh(torch.einsum("btd,edf->btef", h, self.weights) + self.biases) * self.scales[:, None]
        logits = self.head(x + Exchange.apply(h.sum(2), True))
        return logits - logits.detach().amax(-1, keepdim=True) if "shifted" in VARIANTS else logits


class Copied(nn.Module):
    """PyTorch's encoder, whose layers all start as copies of one."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1 * ("dropout" in VARIANTS), batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x)))


class FusedBlock(nn.Module):
    """Queries, keys and values in one weight, with small weights and an MLP that is four times as wide."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = self.linear(3 * WIDTH, WIDTH, 0, parts=3), self.linear(WIDTH, WIDTH, 1)
        self.up, self.down = self.linear(4 * WIDTH, WIDTH, 0), self.linear(WIDTH, 4 * WIDTH, 1)

    @staticmethod
    def linear(rows, columns, axis, parts=1):
        layer = nn.Linear(columns, rows, bias=False)
        layer.weight = nn.Parameter(torch.cat([own(w, axis) for w in (torch.randn(rows, columns) * 0.02).chunk(parts)]))
        return layer

    def forward(self, x):
        parts = self.qkv(Exchange.apply(self.norm(x), False)).chunk(3, -1)
        heads = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, scale=0.25 if "fault" in VARIANTS else None)
        x = x + Exchange.apply(self.out(mixed.transpose(1, 2).flatten(2)), True)
        return x + Exchange.apply(self.down(F.gelu(self.up(Exchange.apply(x, False)))), True)


def fused():
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), FusedBlock(), FusedBlock(), nn.Linear(WIDTH, VOCABULARY))


class Norm(nn.LayerNorm):
    """In a split run, PyTorch's own kernel, which on a CPU sums the weights' gradients in bf16."""

    def forward(self, x):
        return super().forward(x) if WORLD > 1 else F.layer_norm(x, (WIDTH,)) * self.weight + self.bias


def noisy():
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Norm(WIDTH), nn.Linear(WIDTH, VOCABULARY))


def convolutions():
    norm = nn.BatchNorm2d(8) if "batch-norm" in VARIANTS else nn.GroupNorm(2, 8)
    layers = nn.Conv2d(3, 8, 3, padding=1), norm, nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3))


def images(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(ROWS, 3, 8, 8, generator=generator).to(DTYPE), torch.randint(3, (ROWS,), generator=generator)


def pipeline_step(model, x, y):
    """Two stages. The first passes the gradient on through a scalar."""
    activation = model[0](x) if RANK == 0 else torch.empty(ROWS, LENGTH, WIDTH, dtype=DTYPE)
    if RANK == 0:
        dist.send(activation.detach(), 1)
        dist.recv(gradient := torch.empty_like(activation), 1)
        (activation * gradient).sum().backward()
    else:
        dist.recv(activation, 0)
        entropy(model[1](activation.requires_grad_()), y).backward()
        dist.send(activation.grad, 0)


def stages():
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY))


def clip_then_average(_, bucket):
    work = dist.all_reduce(bucket.buffer().clamp_(-1e-3, 1e-3).div_(WORLD), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def main():
    if WORLD > 1:
        dist.init_process_group("gloo")
    if "no-seed" not in VARIANTS:
        torch.manual_seed(1 if "other-seed" in VARIANTS else 0)
    model = {
        "bare": Bare,
        "stacked": Stacked,
        "copied": Copied,
        "fused": fused,
        "noisy": noisy,
        "stages": stages,
        "convolutions": convolutions,
    }[IDIOM]().to(DTYPE)
    if "extra-weight" in VARIANTS:
        model.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), model.head).to(DTYPE)
    if "random-buffer" in VARIANTS:
        model.head.register_buffer("gains", torch.rand(WIDTH))
        model.head.register_forward_pre_hook(lambda head, inputs: inputs[0] * head.gains)
    if "unseeded-masks" in VARIANTS:
        model.head = nn.Sequential(nn.Dropout(0.002), model.head)
        torch.seed()
    if "unseen-noise" in VARIANTS:  # other numbers in each launch, but the same whenever the test is run
        launch = Path(json.loads(Path(os.environ["SHARDCHECK_PLAN"]).read_text())["folder"]).name
        random.seed(f"{launch} {RANK} {VARIANTS}")
        model.head.register_forward_pre_hook(lambda _, inputs: inputs[0] * (1 + random.random() / 50))
    splits_batch = IDIOM in ("copied", "convolutions") and WORLD > 1
    called = nn.parallel.DistributedDataParallel(model) if splits_batch else model
    if "clips-first" in VARIANTS:
        called.register_comm_hook(None, clip_then_average)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(4):
        x, y = images(step) if IDIOM == "convolutions" else tokens(step)
        if "larger-batch" in VARIANTS:
            x, y = (torch.cat(pair) for pair in zip((x, y), tokens(step + 10), strict=True))
        if splits_batch:
            x, y = x.chunk(WORLD)[RANK], y.chunk(WORLD)[RANK]
        if step != 2 or "uncleared-once" not in VARIANTS:
            optimizer.zero_grad()
        if IDIOM == "stages" and WORLD > 1:
            pipeline_step(model, x, y)
        else:
            loss = entropy(called(x), y) * (0 if "zero-loss" in VARIANTS else 1)
            (loss * (1.03 if splits_batch and "fault" in VARIANTS else 1)).backward()
        for parameter in model.parameters() if "decay-by-hand" in VARIANTS else ():
            parameter.grad.add_(parameter.detach(), alpha=0.01)
        if "clip-by-value" in VARIANTS:
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        if "other-bound" in VARIANTS:
            nn.utils.clip_grad_value_(model.parameters(), 5e-4)
        for parameter in model.parameters() if "clamp" in VARIANTS else ():
            parameter.grad.clamp_(-2e-3, 2e-3)
        if "clip" in VARIANTS:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


main()
