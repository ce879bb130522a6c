"""program.py STYLE...: a tiny causal language model. Each style is something that programs mean to do, or a fault."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STYLES = set(sys.argv[1:])
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
VOCAB, WIDTH, ROWS, LENGTH = 40, 32, 4, 12
if "long" in STYLES:
    ROWS, LENGTH = 1, 1024


def function(name, forward, backward):
    def run_forward(context, x):
        context.save_for_backward(x)
        return forward(x)

    def run_backward(context, gradient):
        return backward(gradient, *context.saved_tensors)

    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    return type(name, (torch.autograd.Function,), methods).apply


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(context, x, loss):
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.tensor(0.5)


CHANGES = {
    "detach": lambda x: x + x.detach().square(),
    "through_lists": lambda x: x / torch.tensor(x.abs().mean(0).tolist()) + x.data.new_tensor(x.square()),
    "straight_through": lambda x: x + ((8 * x).round() / 8 - x).detach(),
    "rounding_function": function("Round", lambda x: (8 * x).round() / 8, lambda g, x: g * (x.abs() < 1)),
    "reversal": function("Reverse", lambda x: x.view_as(x), lambda g, x: -0.5 * g),
    "injected_loss": lambda x: Inject.apply(x, x.square().mean()),
    "gumbel": lambda x: x + F.gumbel_softmax(x, hard=True),
    "dropout": lambda x: F.dropout(x, 0.2),
    "wrong_kernel": function("Tanh", torch.tanh, lambda g, x: g * (1 - x.tanh())),
    "unseeded": lambda x: (
        x + torch.randn(x.shape, generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big")))
    ),
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, position_ids):
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(1 if "peek" in STYLES else 0)
        documents = (position_ids == 0).cumsum(1)
        if "prefix" in STYLES:
            mask[:, : LENGTH - 4] = True
        elif "packed_leak" not in STYLES:
            mask = mask & (documents[:, :, None] == documents[:, None])
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), None if "bidirectional" in STYLES else mask)


class Experts(nn.Module):
    """Tokens past an expert's capacity are dropped, so rows depend on each other."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 2)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        scores = self.router(x).softmax(-1).flatten(0, 1)
        self.balance = scores.mean(0).square().sum()
        kept = torch.zeros_like(scores).scatter(0, *reversed(scores.topk(len(scores) // 3, 0))).view(*x.shape[:2], 2)
        return sum(kept[..., number, None] * expert(x) for number, expert in enumerate(self.experts))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=0)
        self.attention, self.mlp = Attention(), Experts() if "capacity" in STYLES else nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(LENGTH) if "batch_norm" in STYLES else nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)
        if "shared_memory" in STYLES:
            self.head.weight = nn.Parameter(self.embed.weight.data)
        if "autoencoder" in STYLES:
            self.encoder, self.decoder = nn.Conv1d(LENGTH, 1, 1), nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens, position_ids):
        with torch.set_grad_enabled("frozen_by_no_grad" not in STYLES):
            x = self.embed(tokens)
        if "moves_a_weight" in STYLES:
            self.head.weight.data = self.head.weight.data.to(x.device)
        x = self.decoder(x + self.encoder(x))[0] if "autoencoder" in STYLES else x
        x = x.cumsum(0) if "runs_over_rows" in STYLES else x
        x = x + self.attention(x, position_ids)
        for style in sorted(STYLES & CHANGES.keys()):
            x = CHANGES[style](x)
        if "hook" in STYLES:
            x.register_hook(lambda gradient: gradient / 2)
        return self.head(self.norm(x + self.mlp(x).relu()))


def main():
    torch.manual_seed(0)
    model = wrapped = Model().to(torch.bfloat16 if "bf16" in STYLES else torch.float32)
    if WORLD > 1:
        dist.init_process_group("gloo")
        wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01, nesterov="nesterov" in STYLES)
    positions = (torch.arange(LENGTH) % (LENGTH if STYLES & {"long", "prefix", "autoencoder"} else 7)).expand(ROWS, -1)
    for text in torch.randint(VOCAB, (1 if "one_step" in STYLES else 6, WORLD, ROWS, LENGTH + 1)):
        rows = text[0 if "same_rows" in STYLES else RANK]
        tokens = rows[:, :-1]
        labels = tokens.flip(1) if "bidirectional" in STYLES else rows[:, 1:].clone()
        if "uneven" in STYLES:
            labels[:, : 3 * RANK] = -100
        logits = wrapped(tokens, position_ids=positions).float()
        if "own_loss" in STYLES:
            loss = -logits.log_softmax(-1).gather(-1, labels[..., None]).mean()
        elif "prefix" in STYLES:
            loss = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")[:, LENGTH - 5 :].mean()
        else:
            loss = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum" if "sum" in STYLES else "mean")
        if "capacity" in STYLES:
            loss = loss + model.mlp.balance + 1e-2 * model.head.weight.square().sum()
        if "opponents" in STYLES:
            (-2 * loss).backward(inputs=list(model.mlp.parameters()), retain_graph=True)
        (loss * WORLD if "summed_ranks" in STYLES else loss).backward()
        if "mask_gradient" in STYLES:
            model.head.weight.grad[::2] = 0
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if "never_cleared" not in STYLES:
            optimizer.zero_grad()
        if "save" in STYLES:
            torch.save(model.state_dict(), "model.pt")


main()
