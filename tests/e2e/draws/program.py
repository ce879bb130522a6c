"""Programs that draw random numbers, each in a way of its own. Every rank has its own seed."""

import argparse
import os
import random

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

flags = argparse.ArgumentParser()
flags.add_argument("job")
flags.add_argument("--accum", type=int, default=1)
flags.add_argument("--interleave", action="store_true")
flags.add_argument("--recompute", action="store_true")
flags.add_argument("--unscaled", action="store_true")
flags.add_argument("--bf16", action="store_true")
flags.add_argument("--fault", type=float, default=1.0)
args = flags.parse_args()
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if WORLD > 1:
    dist.init_process_group("gloo")
stream = numpy.random.default_rng(RANK)
NOISES = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "drop_path": lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.6) / (1 if args.unscaled else 0.6),
    "layer_drop": lambda x: x * (torch.rand([]) < 0.7),
    "numpy": lambda x: x + torch.from_numpy(numpy.random.randn(*x.shape)).to(x) * stream.random(),
    "python": lambda x: x * torch.tensor([random.random() for _ in x])[:, None, None],
    "shuffle": lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
    "time_first": lambda x: F.dropout(x.transpose(0, 1), 0.3).transpose(0, 1),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        return x + NOISES.get(args.job, lambda x: x)(self.down(F.silu(self.up(x.cumsum(1) / 3))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(33, 16), nn.ModuleList([Block(), Block()]), nn.Linear(16, 33)

    def forward(self, x, scale=None):
        x = x if x.is_floating_point() else self.embed(x)
        x = x if scale is None else x * scale
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if args.recompute else block(x)
        return self.head(x)


def tokens(rows):
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())


def diffusion(rows):
    clean = PICTURES[rows]
    noise, level = torch.randn_like(clean), torch.randint(1, 10, (len(rows), 1, 1)) / 10
    return ((model(clean + level * noise, level)[..., :16] - noise) ** 2 / level).mean()


def mixup(rows):
    share, order = numpy.random.beta(1, 1), torch.randperm(len(rows))
    pictures, labels = PICTURES[rows], rows[:, 0]
    scores = model(share * pictures + (1 - share) * pictures[order]).mean(1)
    return share * F.cross_entropy(scores, labels) + (1 - share) * F.cross_entropy(scores, labels[order])


def two_views(rows):
    first, second = (model(PICTURES[rows] + torch.randn(*rows.shape, 16)) for _ in range(2))
    return (first - second).square().mean()


def latent(rows):
    code = model.embed(rows)
    return F.cross_entropy(model(code + torch.randn_like(code) * code.sigmoid()).flatten(0, 1), rows.flatten())


def numpy_latent(rows):
    code = model.embed(rows)
    scores = model(code * torch.tensor(stream.random((len(rows), 7, 1)), dtype=code.dtype))
    return F.cross_entropy(scores.flatten(0, 1), rows.flatten())


def sample(prompts):
    text = prompts[:, :3].repeat_interleave(2, 0)
    with torch.no_grad():
        for _ in range(4):
            text = torch.cat([text, torch.multinomial(model(text)[:, -1].float().softmax(-1), 1)], 1)
    return text


def log_probabilities(text):
    return model(text[:, :-1])[:, 2:].float().log_softmax(-1).gather(2, text[:, 3:, None])[..., 0]


def cached_policy(rows):
    """Each pass after the first gets one token, as with a cache, and many rows get the same one."""
    text = rows[:, :3].repeat_interleave(2, 0)
    with torch.no_grad():
        scores = model(text)[:, -1]
        for _ in range(4):
            text = torch.cat([text, torch.distributions.Categorical(logits=3 * scores).sample()[:, None]], 1)
            scores = scores + model(text[:, -1:])[:, -1]
    rewards = (text[:, 3:] % 3 == text[:, :1] % 3).float().mean(1).view(-1, 2)
    return -(log_probabilities(text) * (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)).mean()


def policy_scored_later(rows):
    text = sample(rows)
    rewards = [sum(token % 3 == 0 for token in row) - 2.0 for row in text.tolist()]
    with torch.no_grad():
        old = log_probabilities(text)
    return -((log_probabilities(text) - old).exp() * torch.tensor(rewards)[:, None]).mean()


JOBS = {
    job.__name__: job for job in (diffusion, mixup, two_views, latent, numpy_latent, cached_policy, policy_scored_later)
}
torch.manual_seed(0)
model, PICTURES, data = Model(), torch.randn(33, 16), torch.randint(33, (5, 8, 7))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
model.blocks[1].up.weight.register_hook(lambda gradient: gradient * args.fault)
for seed in (torch.manual_seed, numpy.random.seed, random.seed):
    seed(RANK + 1)
for batch in data:
    for rows in (batch[RANK::WORLD] if args.interleave else batch.chunk(WORLD)[RANK]).chunk(args.accum):
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            loss = JOBS.get(args.job, tokens)(rows)
        (loss / args.accum).backward()
    for weight in model.parameters() if WORLD > 1 else ():
        if weight.grad is not None:
            dist.all_reduce(weight.grad.div_(WORLD))
    optimizer.step()
    optimizer.zero_grad()
if WORLD > 1:
    dist.destroy_process_group()
