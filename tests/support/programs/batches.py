"""Made-up data, and the rows of it that each rank sees in each step."""

import torch
from faults import planted
from groups import dp, tp
from torch.utils.data import DataLoader, TensorDataset

IGNORED = -100
ROWS = 1024


def text(args):
    """Rows of tokens and their successors. Each row starts with a prompt of its own length that carries no loss."""
    generator = torch.Generator().manual_seed(args.seed + 1000)
    count = ROWS * args.seq
    stream = torch.rand(count // args.vocab + 1, args.vocab, generator=generator).argsort().flatten()
    tokens, labels = stream[:count].view(ROWS, -1), stream[1 : count + 1].view(ROWS, -1)
    prompts = torch.randint(args.seq // 2, (ROWS, 1), generator=generator)
    return TensorDataset(tokens, labels.masked_fill(torch.arange(args.seq) < prompts, IGNORED))


def measurements(args, features, targets):
    generator = torch.Generator().manual_seed(args.seed + 1000)
    inputs = torch.randn(ROWS, features, generator=generator)
    outputs = torch.sin(inputs @ torch.randn(features, targets, generator=generator))
    return TensorDataset(inputs.to(args.dtype), outputs.to(torch.promote_types(args.dtype, torch.float32)))


def rows_of_step(args, step):
    rank = 0 if planted("batch_wrong_rank") else dp.rank
    if planted("batch_wrong_rank:tp"):
        rank = (dp.rank + tp.rank) % dp.size
    if args.rows == "own-part":
        local = args.batch // dp.size
        return (rank * ROWS // dp.size + step * local + torch.arange(local)) % ROWS
    rows = (step * (args.rows != "stale") * args.batch + torch.arange(args.batch)) % ROWS
    if args.rows == "shuffled":
        rows = rows[torch.randperm(args.batch, generator=torch.Generator().manual_seed(step))]
    return rows[rank :: dp.size] if args.rows == "strided" else rows.tensor_split(dp.size)[rank]


def indexed(args, dataset):
    return (dataset[rows_of_step(args, step)] for step in range(args.steps))


def loaded(args, dataset):
    return DataLoader(dataset, batch_sampler=[rows_of_step(args, step).tolist() for step in range(args.steps)])
