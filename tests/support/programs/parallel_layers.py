"""Tensor-parallel layers that hide their collectives, in Megatron-LM's manner. Each is cut from a whole weight."""

import math

import torch
import torch.nn.functional as F
from batches import IGNORED
from exchanges import copy_to, exchange, gather, sum_and_scatter, sum_over
from faults import planted
from groups import mark_shard, tp
from options import widen
from torch import nn

SEQUENCE = 1  # activations are (batch, sequence, width)


def cut(weight, dim=0, parts=1):
    """This rank's shard of a weight that is `parts` matrices fused along `dim`."""
    if planted("fused_weight_split_wrong"):
        parts = 1
    rank = 0 if planted("wrong_slice_loaded") else tp.rank
    shard = nn.Parameter(torch.cat([part.tensor_split(tp.size, dim)[rank] for part in weight.chunk(parts, dim)], dim))
    mark_shard(shard)
    return shard


def first_index(total):
    """Where this rank's shard of `total` rows starts."""
    return int(tp.part(torch.arange(total))[0])


def enter(x, sequence_parallel):
    if not sequence_parallel:
        return copy_to(x, tp)
    if planted("exchange_wrong_axis"):
        return gather(x, tp, 0).view(len(x), -1, x.shape[-1])
    return gather(x, tp, SEQUENCE)


def enter_in_fp8(x, sequence_parallel):
    largest = x.detach().abs().max()
    scale = (largest if planted("fp8_scale_not_shared") else tp.max(largest)) / 256
    scaled = x / scale
    rounded = scaled + (scaled.detach().to(torch.float8_e4m3fn).to(x.dtype) - scaled.detach())
    return enter(rounded, sequence_parallel) * scale


def leave(x, sequence_parallel):
    if not sequence_parallel:
        return sum_over(x, tp)
    if planted("backward_wrong_shard"):
        return exchange(x, tp, lambda x: tp.sum_part(x, SEQUENCE), lambda g: g.repeat(1, tp.size, 1))
    return sum_and_scatter(x, tp, SEQUENCE)


class ColumnParallelLinear(nn.Module):
    def __init__(self, args, weight, bias, parts=1):
        super().__init__()
        self.sequence_parallel, self.fp8 = args.sp, args.fp8
        self.weight, self.bias = cut(weight, 0, parts), cut(bias, 0, parts)

    def forward(self, x):
        if not planted("input_grad_not_reduced"):
            x = (enter_in_fp8 if self.fp8 else enter)(x, self.sequence_parallel)
        return F.linear(x, self.weight, self.bias)


class RowParallelLinear(nn.Module):
    def __init__(self, args, weight, bias):
        super().__init__()
        self.sequence_parallel = args.sp
        self.weight, self.bias = cut(weight, 1), nn.Parameter(bias)

    def forward(self, x):
        y = F.linear(x, self.weight)
        if not planted("output_not_reduced"):
            y = leave(y, self.sequence_parallel)
        if planted("output_reduced_twice"):
            y = sum_over(y, tp)
        if planted("grad_reduced_twice"):
            y = copy_to(y, tp)
        if planted("bias_added_n_times"):
            return y + sum_over(self.bias, tp).to(y.dtype)
        return y + self.bias.to(y.dtype)


class VocabParallelEmbedding(nn.Module):
    def __init__(self, args, weight):
        super().__init__()
        self.sequence_parallel, self.first = args.sp, first_index(len(weight))
        self.weight = cut(weight)

    def forward(self, tokens):
        return leave(look_up(tokens, self.first, len(self.weight), self.rows), self.sequence_parallel)

    def rows(self, indices):
        return F.embedding(indices, self.weight)


def look_up(tokens, first, count, embed):
    """The embeddings of the `count` tokens from `first` on, and zeros for the tokens of other ranks."""
    indices = tokens - first
    lowest = 1 if planted("embedding_mask_edge") and first > 0 else 0
    foreign = (indices < lowest) | (indices >= count)
    return embed(indices.masked_fill(foreign, 0)).masked_fill(foreign[..., None], 0)


class VocabParallelHead(nn.Module):
    def __init__(self, args, weight):
        super().__init__()
        self.sequence_parallel = args.sp
        self.weight = cut(weight)

    def forward(self, x):
        if not planted("input_grad_not_reduced:head"):
            x = enter(x, self.sequence_parallel)
        return F.linear(x, self.weight)


def vocab_parallel_cross_entropy(logits, labels, first, vocab, smoothing):
    """Each token's loss, from this rank's logits, which start at column `first`. Columns from `vocab` on are masked."""
    columns = first + torch.arange(logits.shape[-1])
    padding = columns >= vocab
    logits = widen(logits).masked_fill(padding, -math.inf)
    largest = logits.detach().amax(-1, keepdim=True)
    logits = logits - (largest if planted("vocab_loss_local") else tp.max(largest))
    log_sum = sum_over(logits.exp().sum(-1), tp).log()
    target = sum_over(logits.masked_fill(columns != labels[..., None], 0).sum(-1), tp)
    if smoothing:
        real = logits.masked_fill(padding, 0)
        mean = real.mean(-1) if planted("vocab_loss_local:smoothing") else sum_over(real.sum(-1), tp) / vocab
        target = (1 - smoothing) * target + smoothing * mean
    return (log_sum - target).masked_fill(labels == IGNORED, 0)
