"""The optimizers that the flags choose from, and a ZeRO-style shard of a flat buffer."""

import torch
import torch.nn.functional as F
from faults import planted
from groups import replicas
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def flatten(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@torch.no_grad()
def unflatten(flat, tensors):
    sizes = [tensor.numel() for tensor in tensors]
    for tensor, values in zip(tensors, flat[: sum(sizes)].split(sizes), strict=True):
        tensor.copy_(values.view_as(tensor))


class Lamb(torch.optim.Optimizer):
    """Momentum, with each tensor's update scaled to the norm of the whole tensor."""

    def __init__(self, params, lr, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self):
        seen = local if planted("optimizer_sees_shard") else whole
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.mul_(group["momentum"]).add_(weight.grad)
                trust = seen(weight).norm().item() / max(seen(average).norm().item(), 1e-30)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(average, alpha=group["lr"] * trust)


class FlatShard:
    """This rank's slice of some parameters laid end to end. The optimizer sees only `self.parameter`."""

    def __init__(self, parameters, copies, dtype):
        self.parameters = parameters
        self.parameter = torch.nn.Parameter(replicas.part(self.padded(parameters)).to(dtype, copy=True))
        # How many ranks hold each element, which the gradient norm needs.
        counts = [torch.full_like(p, copies(p) / replicas.size) for p in parameters]
        self.copies = replicas.part(self.padded(counts)).clamp(min=1)

    @staticmethod
    def padded(tensors):
        flat = flatten(tensors)
        return F.pad(flat, (0, -len(flat) % replicas.size))

    def reduce_gradient(self):
        gradients = self.padded(p.grad for p in self.parameters).to(self.parameter.dtype)
        self.parameter.grad = replicas.sum_part(gradients) / replicas.size

    def gather_weights(self, stale):
        flat = replicas.gather(self.parameter)
        if stale:
            flat = self.padded(self.parameters)
            replicas.part(flat).copy_(self.parameter.detach())
        unflatten(flat, self.parameters)


def decay_groups(args, model):
    trained = [p for p in model.parameters() if p.requires_grad]
    if args.decay_all:
        return [{"params": trained, "weight_decay": args.weight_decay}]
    matrices = {"params": [p for p in trained if p.ndim > 1], "weight_decay": args.weight_decay}
    vectors = {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0}
    return [group for group in (matrices, vectors) if group["params"]]


def build_one(args, name, groups):
    kernel = {args.kernel: True} if args.kernel else {}
    kind, settings = {
        "adamw": (torch.optim.AdamW, {"betas": (0.9, args.beta2), **kernel}),
        "sgd": (torch.optim.SGD, {"momentum": 0.9, **kernel}),
        "lamb": (Lamb, {}),
    }[name]
    if args.zero == "torch":
        return ZeroRedundancyOptimizer(groups, kind, replicas.handle, lr=args.lr, **settings)
    return kind(groups, lr=args.lr, **settings)


def build(args, groups):
    names = args.optimizer.split("+")
    if len(names) == 1:
        return [build_one(args, names[0], groups)]
    return [build_one(args, name, [group]) for name, group in zip(names, groups, strict=True)]
