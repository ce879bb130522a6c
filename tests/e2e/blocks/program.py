"""A deep, narrow model in bf16, whose blocks are joined in one of several ways. Its words: a style, then variants."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, DEPTH, WRONG, CLASSES = 48, 12, 7, 64
STYLE, VARIANTS = sys.argv[1], sys.argv[2:]
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=1 / weight.shape[1] ** 0.5)

    def branch(self, x):
        return self.down(torch.tanh(self.up(functional.rms_norm(x, x.shape[-1:])) * slopes.get(self, 1)))

    def forward(self, x=None, pending=None, stream=None):
        if STYLE == "keyword":
            return stream + self.branch(stream), None
        if STYLE == "two-streams":
            return self.branch(x + pending), x + pending
        return self.branch(x) if "sum-outside" in VARIANTS else x + self.branch(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(CLASSES, WIDTH)
        widths = [WIDTH if STYLE != "stages" or place < DEPTH // 2 else WIDTH + 16 for place in range(DEPTH)]
        self.parts = nn.ModuleList(Block(width) for width in widths)
        self.widen = nn.Linear(WIDTH, widths[-1], bias=False) if STYLE == "stages" else None
        self.head = nn.Linear(widths[-1], CLASSES, bias=False)

    def forward(self, tokens):
        x = first = self.words(tokens)
        pending = x * 0.5
        for place, block in enumerate(self.parts):
            if STYLE == "keyword":
                x, _ = block(stream=x)
            elif STYLE == "two-streams":
                x, pending = block(x, pending)
            elif STYLE == "never-called":
                x = block.forward(x)
            elif "reentrant" in VARIANTS or "recompute" in VARIANTS:
                x = checkpoint(block, x, use_reentrant="reentrant" in VARIANTS)
            else:
                x = self.widen(x) if self.widen and place == DEPTH // 2 else x
                x = x + block(x) if "sum-outside" in VARIANTS else block(x)
        if "breaks" in VARIANTS and torch.equal(x, first):
            raise RuntimeError("the blocks did nothing")
        x = x + pending if STYLE == "two-streams" else x
        return self.head(functional.rms_norm(x, x.shape[-1:]))


torch.manual_seed("other-seed" in VARIANTS)
model = Model().bfloat16()
slopes = {model.parts[WRONG]: 1.06} if "slope" in VARIANTS else {}
if "factor" in VARIANTS:
    model.parts[WRONG].down.weight.register_hook(lambda gradient: gradient * 1.025)
if "long-input-gradient" in VARIANTS:
    model.parts[WRONG].register_full_backward_hook(lambda _, sent, received: (sent[0] * 1.05,))
if "long-output" in VARIANTS:  # in the forward only, so no gradient of this block shows it
    model.parts[WRONG].register_forward_hook(lambda _, given, output: output + output.detach() * 0.05)
for block in model.parts if "compiled" in VARIANTS else ():
    block.compile(backend="eager")
if WORLD > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for rows in torch.randint(CLASSES, (3 if "short" in VARIANTS else 6, 8, 33)):
    rows = rows.chunk(WORLD)[RANK]
    functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if "late" in VARIANTS:  # an inner layer goes wrong from the second step on
        getattr(model, "module", model).parts[WRONG].down.register_forward_hook(
            lambda _, given, output: output.flip(-1)
        )
