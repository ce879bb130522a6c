"""A tiny language model that only infers, in many ways that should all give the same log-probabilities."""

import argparse
import io
import os

import torch
import torch.nn.functional as F
from torch import nn

FAULTS = ("positions", "angles", "permuted", "interleaved", "scale", "mask", "shift", "top_p", "stale", "token")
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--read", choices=["alone", "padded", "packed", "cache", "own-cache", "onnx"], default="alone")
parser.add_argument("--generate", choices=["greedy", "sample", "beams"])
parser.add_argument("--precision", choices=TYPES, default="fp32")
parser.add_argument("--cache-type", choices=TYPES)
parser.add_argument("--gradients", action="store_true")
parser.add_argument("--fault", choices=FAULTS)
for name, default in {"--depth": 2, "--width": 32, "--vocab": 48, "--seed": 0}.items():
    parser.add_argument(name, type=int, default=default)
args, _ = parser.parse_known_args()
HEADS, PREFILL = 2, 6


def rotated(x, angles):
    first, second = (x[..., ::2], x[..., 1::2]) if args.fault == "interleaved" else x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype)[:, None], angles.sin().to(x.dtype)[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Angles(nn.Module):
    def forward(self, positions):
        half = args.width // HEADS // 2
        late = int(args.fault == "angles" and positions.shape[1] == 1)
        return (positions + late)[..., None] * 100.0 ** (-torch.arange(half) / half)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim = args.width // HEADS
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(args.width, args.width) for _ in range(4))

    def forward(self, x, angles, opened, kept):
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotated(q, angles), rotated(k, angles)
        if kept is not None:
            new = torch.cat([k, v], 1).to(TYPES[args.cache_type or args.precision])
            kept[:] = [torch.cat([*kept, new], 2)]
            k, v = kept[0].to(q.dtype).chunk(2, 1)
        scores = q @ k.transpose(2, 3) * (1 if args.fault == "scale" else self.head_dim**-0.5)
        return self.o_proj((scores.masked_fill(~opened, -1e4).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(args.width), Attention()
        self.up, self.down = nn.Linear(args.width, 2 * args.width), nn.Linear(2 * args.width, args.width)

    def forward(self, x, *rest):
        x = x + self.attention(self.norm(x), *rest)
        return x + self.down(F.silu(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.angles = nn.Embedding(args.vocab, args.width), Angles()
        self.blocks = nn.ModuleList(Block() for _ in range(args.depth))
        self.head = nn.Linear(args.width, args.vocab)
        self.kept = None

    def forward(self, ids, positions, mask=None, cache=None):
        return self.logits(ids, positions, mask, cache)

    def logits(self, ids, positions, mask, cache):
        past = cache[0][0].shape[2] if cache and cache[0] else 0
        columns = torch.arange(past + ids.shape[1])
        opened = (columns <= columns[past:, None])[None, None]
        if mask is not None:
            opened = opened & mask[:, None, None].bool()
        if args.read == "packed" and args.fault != "mask":
            sequences = (positions == 0).cumsum(1)
            opened = opened & (sequences[:, None, :, None] == sequences[:, None, None])
        x, angles = self.table(ids), self.angles(positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, opened, cache and cache[layer])
        logits = self.head(x)
        if args.fault == "top_p":
            ordered = logits.sort(descending=True).values
            kept = (ordered.softmax(-1).cumsum(-1) < 0.8).sum(-1, keepdim=True)
            logits = logits.masked_fill(logits < ordered.gather(-1, kept), -torch.inf)
        return logits.roll(1, 1) if args.fault == "shift" else logits.log_softmax(-1) if cache else logits


class WithOwnCache(Model):
    def forward(self, ids, positions):
        self.kept = self.kept if positions[0, 0] else [[] for _ in self.blocks]
        return self.logits(ids, positions, None, self.kept)


def in_onnx(model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    example, names, file = (torch.ones(1, 3, dtype=torch.int64),) * 2, ["ids", "positions"], io.BytesIO()
    model(*example)
    axes = {name: {1: "width"} for name in names}
    torch.onnx.export(model, (example[0], example[1].clone()), file, input_names=names, dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda *given: torch.from_numpy(
        session.run(None, dict(zip(names, (t.numpy() for t in given), strict=True)))[0]
    )


def choose(logits):
    return logits.argmax(-1) if args.generate == "greedy" else torch.multinomial(logits.float().softmax(-1), 1)[:, 0]


def one_by_one(model, rows):
    for row in rows:
        start = 0
        for end in range(PREFILL if args.read == "own-cache" else len(row), len(row) + 1 + 4 * bool(args.generate)):
            logits = model(torch.tensor([row[start:end]]), torch.arange(start, end)[None])
            row = row + choose(logits[:, -1]).tolist() if args.generate and end == len(row) else row
            start = end if args.read == "own-cache" else 0


def in_a_batch(model, rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = (ids > 0).long()
    cache = [[] for _ in model.blocks] if args.read == "cache" else None
    start = 0
    for end in range(PREFILL if cache and not args.generate else width, width + 1 + 4 * bool(args.generate)):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:end] + (args.fault == "positions" and start > 0)
        forgotten = args.fault == "mask" and (start > 0 or not cache)
        logits = model(ids[:, start:end], positions, None if forgotten else mask[:, :end], cache)[:, -1]
        if args.generate == "beams":
            best = logits.log_softmax(-1).flatten().topk(len(rows)).indices
            lines, chosen = best // args.vocab, best % args.vocab
            ids, mask, cache = ids[lines], mask[lines], cache and [[kept[0][lines]] for kept in cache]
        elif args.generate:
            chosen = choose(logits)
        if args.generate:
            ids, mask = torch.cat([ids, chosen[:, None]], 1), F.pad(mask, (0, 1), value=1)
        start = end if cache else 0


torch.manual_seed(args.seed)
model = (WithOwnCache if args.read == "own-cache" else Model)().eval()
for name, weight in model.named_parameters():
    if "q_proj" in name or "k_proj" in name:
        weight.data *= 3
        if args.fault == "permuted":
            weight.data = weight.unflatten(0, (HEADS, 2, -1)).transpose(1, 2).reshape(weight.shape)
    if args.fault == "stale" and name == f"blocks.{args.depth - 1}.up.weight":
        weight.data += 0.01 * torch.randn_like(weight)
model.to(TYPES[args.precision])
generator = torch.Generator().manual_seed(1)
rows = [[1, *torch.randint(2, args.vocab, (count,), generator=generator).tolist()] for count in (10, 7, 9)]
rows = [[2, *row] for row in rows] if args.fault == "token" else rows
torch.seed()  # no two runs sample alike

with torch.set_grad_enabled(args.gradients):
    if args.read == "packed":
        model(
            torch.tensor([[token for row in rows for token in row]]),
            torch.cat([torch.arange(len(r)) for r in rows])[None],
        )
    elif args.read in ("padded", "cache"):
        in_a_batch(model, rows)
    else:
        one_by_one(in_onnx(model) if args.read == "onnx" else model, rows)
