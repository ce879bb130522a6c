import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[3]
SHARDCHECK = ROOT / "build" / "shardcheck"

# Every test's program begins with this.
PRELUDE = """
import copy, os, sys
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if WORLD > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(16), nn.Linear(16, 24), nn.Linear(16, 24)
        self.down, self.drop = nn.Linear(24, 16), nn.Dropout(dropout)

    def forward(self, x):
        h = self.norm(x)
        return x + self.drop(self.down(F.silu(self.gate(h)) * self.up(x)))


def network(dropout=0.0):
    return nn.Sequential(nn.Embedding(33, 16), Block(dropout), Block(dropout), nn.Linear(16, 33))


def batches(steps=4):
    for rows in torch.randint(33, (steps, 8, 7), generator=torch.Generator().manual_seed(1)):
        own = rows.chunk(WORLD)[RANK]
        yield own[:, :-1], own[:, 1:]


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def average(tensors):
    for tensor in tensors if WORLD > 1 else ():
        dist.all_reduce(tensor.div_(WORLD))


def train(model, optimizer=None, forward=None, steps=4):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    for x, y in batches(steps):
        loss_of((forward or model)(x), y).backward()
        average(p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        optimizer.step()
        optimizer.zero_grad()
"""


class Record:
    """One rank's record, read with json and safetensors alone."""

    def __init__(self, folder, rank=0):
        self.folder, self.rank = folder, rank
        self.lines = [json.loads(line) for line in (folder / f"rank{rank}.jsonl").read_text().splitlines()]
        self.names = {
            kind: {line["id"]: line["name"] for line in self.find(event=kind)} for kind in ("module", "parameter")
        }

    def find(self, **wanted):
        """The lines with these keys. `module` and `parameter` are given by name."""

        def value(line, key):
            return self.names[key].get(line.get(key)) if key in ("module", "parameter") else line.get(key)

        return [line for line in self.lines if all(value(line, key) == item for key, item in wanted.items())]

    def tensors(self, **wanted):
        files = self.folder / f"rank{self.rank}"
        lines = self.find(**wanted)
        return [load_file(f"{files}.step{at['file']}.safetensors")[at["key"]].view(at["shape"]) for at in lines]

    def tensor(self, **wanted):
        (only,) = self.tensors(**wanted)
        return only


class Bench:
    def __init__(self, launcher, folder):
        self.launcher, self.folder = launcher, folder
        self.count = 0

    def command(self, source, ranks=1):
        self.count += 1
        script = self.folder / f"program{self.count}.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        return [*self.launcher(ranks), str(script)]

    def run(self, words):
        environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
        return subprocess.run(words, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=100)

    def plain(self, source, ranks=1):
        done = self.run(self.command(source, ranks))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def launch(self, source, *flags, ranks=1):
        command = self.command(source, ranks)
        trace = self.folder / f"trace{self.count}"
        return trace, self.run([SHARDCHECK, "record", "-o", trace, *flags, "--", *command])

    def record(self, source, *flags, ranks=1):
        trace, done = self.launch(source, *flags, ranks=ranks)
        assert done.returncode == 0, done.stderr
        record = Record(trace)
        record.output = done.stdout
        return record

    def check(self, ref, test, *flags, ranks=2):
        commands = ["--ref", " ".join(self.command(ref)), "--test", " ".join(self.command(test, ranks))]
        done = self.run([SHARDCHECK, "check", *commands, "-o", "out", "--json", *flags])
        assert done.returncode != 2, done.stdout
        return json.loads(done.stdout)


@pytest.fixture(scope="session")
def reference(launcher, tmp_path_factory):
    """The plainest job, steered."""
    return Bench(launcher, tmp_path_factory.mktemp("reference")).record("train(network())", "--steer")


@pytest.fixture
def bench(launcher, tmp_path):
    return Bench(launcher, tmp_path)
