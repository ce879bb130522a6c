"""Process groups and their collectives. Ranks are laid out with tp changing fastest, then cp, dp and pp."""

import torch
import torch.distributed as dist
import torch.distributed.nn  # if imported later, its default arguments keep the default group alive


class Group:
    """One process until it is joined. Collectives return new tensors and record no gradient."""

    def __init__(self):
        self.size, self.rank, self.ranks, self.handle = 1, 0, [0], None

    def join(self, size, stride):
        if size == 1:
            return
        members = torch.arange(dist.get_world_size()).view(-1, size, stride).transpose(1, 2).reshape(-1, size)
        for ranks in members.tolist():
            handle = dist.group.WORLD if size == dist.get_world_size() else dist.new_group(ranks)
            if dist.get_rank() in ranks:
                self.size, self.rank, self.ranks, self.handle = size, ranks.index(dist.get_rank()), ranks, handle

    def reduce(self, x, op):
        x = x.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(x, op, group=self.handle)
        return x

    def sum(self, x):
        return self.reduce(x, dist.ReduceOp.SUM)

    def max(self, x):
        return self.reduce(x, dist.ReduceOp.MAX)

    def part(self, x, dim=0):
        return x.tensor_split(self.size, dim)[self.rank]

    def sum_part(self, x, dim=0):
        return self.part(self.sum(x), dim).clone()

    def gather(self, x, dim=0):
        parts = [x.detach().clone(memory_format=torch.contiguous_format) for _ in range(self.size)]
        if self.size > 1:
            dist.all_gather(parts, x.detach().contiguous(), group=self.handle)
        return torch.cat(parts, dim)

    def all_to_all(self, x, sent, received):
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.detach().contiguous(), received, sent, group=self.handle)
        return result


world, tp, cp, dp, pp, ep = (Group() for _ in range(6))
replicas = Group()  # cp and dp together: the same weights, other tokens
expert_replicas = Group()


def join(args):
    size = args.tp * args.cp * args.dp * args.pp
    if size == 1:
        return
    dist.init_process_group("gloo")
    if size != dist.get_world_size():
        raise SystemExit(f"this layout needs {size} processes, not {dist.get_world_size()}")
    world.join(size, 1)
    tp.join(args.tp, 1)
    cp.join(args.cp, args.tp)
    dp.join(args.dp, args.tp * args.cp)
    replicas.join(args.cp * args.dp, args.tp)
    pp.join(args.pp, size // args.pp)


def leave():
    """A group's threads end with its last reference. One that frees a tensor while Python exits aborts the process."""
    if dist.is_initialized():
        dist.barrier()
        for group in (world, tp, cp, dp, pp, ep, replicas, expert_replicas):
            group.handle = None
        dist.destroy_process_group()


def mark_shard(*parameters):
    """Note that each tensor-parallel rank holds another part of these parameters."""
    for parameter in parameters:
        parameter.is_shard = True


def is_shard(parameter):
    return getattr(parameter, "is_shard", False)
