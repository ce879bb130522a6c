"""Fit a ReLU network to made-up measurements, with tensor and data parallelism written by hand."""

import random

import batches
import options
import torch
import torch.nn.functional as F
from exchanges import copy_to, sum_over
from faults import planted
from groups import mark_shard, tp
from options import widen
from torch import nn
from training import Trainer, prepare

FEATURES, TARGETS = 12, 3


class UnorderedLinear(nn.Linear):
    """Adds up its weight gradient in another order each time, as a kernel with atomic additions does."""

    def forward(self, x):
        order = torch.tensor(random.SystemRandom().sample(range(len(x)), len(x)))
        return super().forward(x[order])[order.argsort()]


class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        linear = UnorderedLinear if args.unordered_sums else nn.Linear
        self.expand = linear(args.width, 2 * args.width)
        self.relu = nn.ReLU(inplace=True)
        self.contract = linear(2 * args.width, args.width)
        for parameter, dim in ((self.expand.weight, 0), (self.expand.bias, 0), (self.contract.weight, 1)):
            parameter.data = tp.part(parameter.data, dim).clone(memory_format=torch.contiguous_format)
            mark_shard(parameter)
        # The bias is added once, after the sum over ranks.
        self.bias = self.contract.bias
        self.contract.bias = None

    def forward(self, x):
        y = self.contract(self.relu(self.expand(x if planted("input_grad_not_reduced") else copy_to(x, tp))))
        if planted("bias_added_n_times"):
            return x + sum_over(y + self.bias, tp)
        return x + sum_over(y, tp) + self.bias


class RegressionTrainer(Trainer):
    def summed_loss(self, inputs, labels):
        if self.args.random_labels:
            labels = torch.randn_like(labels)
        return F.mse_loss(widen(self.model(inputs)), labels, reduction="sum")


def main():
    flags = options.parser(__doc__)
    flags.add_argument("--unordered-sums", action="store_true")
    flags.add_argument("--random-labels", action="store_true", help="all ranks draw from one seed")
    flags.set_defaults(batch=32, clip=0.0)
    args = options.start(flags)
    blocks = [Block(args) for _ in range(args.depth)]
    model = prepare(args, nn.Sequential(nn.Linear(FEATURES, args.width), *blocks, nn.Linear(args.width, TARGETS)))
    RegressionTrainer(args, model).run(batches.loaded(args, batches.measurements(args, FEATURES, TARGETS)))


if __name__ == "__main__":
    main()
