"""A GPT-2 from parallel layers. Every rank draws the whole weights in the same order, and keeps its part of them."""

import math

import torch
import torch.nn.functional as F
from faults import planted
from groups import is_shard, pp, tp
from parallel_layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
    first_index,
    vocab_parallel_cross_entropy,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


def draw_matrix(args, rows, columns):
    return torch.randn(rows, columns) * args.init_std


def draw_bias(args, size):
    return torch.randn(size) * 0.1 if args.biases == "random" else torch.zeros(size)


def draw_linear(args, rows, columns):
    return draw_matrix(args, rows, columns), draw_bias(args, rows)


def draw_vocabulary(args):
    multiple = args.pad_vocab * tp.size if args.pad_vocab else 1
    rows = math.ceil(args.vocab / multiple) * multiple
    if args.draw_padding:
        return draw_matrix(args, rows, args.width)
    return F.pad(draw_matrix(args, args.vocab, args.width), (0, 0, 0, rows - args.vocab))


def layer_norm(args):
    norm = nn.LayerNorm(args.width, eps=args.norm_eps)
    norm.weight.data += draw_bias(args, args.width)
    norm.bias.data += draw_bias(args, args.width)
    return norm


def drop(dropout, x, is_split):
    """Ranks need their own masks on a split activation, and the same mask on a replicated one."""
    if dropout.p == 0 or not dropout.training:
        return x
    own_stream = is_split and not planted("dropout_seed_wrong_group")
    own_stream = own_stream or planted("dropout_seed_wrong_group:replicated")
    seed = int(torch.randint(2**31, ())) + (tp.rank if own_stream else 0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return dropout(x)


class Attention(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.heads, self.head_size = args.heads, args.width // args.heads
        self.alibi, self.layout = args.alibi, args.qkv
        weights, biases = zip(*(draw_linear(args, args.width, args.width) for _ in "qkv"), strict=True)
        if args.qkv == "separate":
            self.q, self.k, self.v = (ColumnParallelLinear(args, *pair) for pair in zip(weights, biases, strict=True))
        elif args.qkv == "blocks":
            self.qkv = ColumnParallelLinear(args, torch.cat(weights), torch.cat(biases), parts=3)
        else:
            self.qkv = ColumnParallelLinear(args, self.interleave(weights), self.interleave(biases))
        self.dropout = nn.Dropout(args.dropout)
        self.out = RowParallelLinear(args, *draw_linear(args, args.width, args.width))

    def interleave(self, tensors):
        return torch.stack([tensor.unflatten(0, (self.heads, -1)) for tensor in tensors], 1).flatten(0, 2)

    def project(self, x):
        if self.layout == "interleaved":
            return self.qkv(x).unflatten(-1, (-1, 3, self.head_size)).unbind(-2)
        flat = self.qkv(x).chunk(3, -1) if self.layout == "blocks" else (self.q(x), self.k(x), self.v(x))
        return [tensor.unflatten(-1, (-1, self.head_size)) for tensor in flat]

    def forward(self, x):
        q, k, v = (tensor.transpose(1, 2) for tensor in self.project(x))
        _, heads, length, _ = q.shape
        size = x.shape[-1] // heads if planted("attention_scale") else self.head_size
        scores = q @ k.transpose(2, 3) / math.sqrt(size)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        if self.alibi:
            first = 0 if planted("local_head_index") else first_index(self.heads)
            slopes = torch.tensor([2 ** (-8 * (first + head + 1) / self.heads) for head in range(heads)])
            scores = scores - (slopes[:, None, None] * distance).to(scores.dtype)
        weights = drop(self.dropout, scores.masked_fill(distance < 0, -math.inf).softmax(-1), is_split=True)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.up = ColumnParallelLinear(args, *draw_linear(args, 4 * args.width, args.width))
        self.act = nn.GELU()
        self.down = RowParallelLinear(args, *draw_linear(args, args.width, 4 * args.width))

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Layer(nn.Module):
    def __init__(self, args, make_mlp):
        super().__init__()
        self.sequence_parallel = args.sp
        self.norm1, self.attn = layer_norm(args), Attention(args)
        self.norm2, self.mlp = layer_norm(args), make_mlp(args)
        self.dropout = nn.Dropout(args.dropout)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + drop(self.dropout, self.mlp(self.norm2(x)), is_split=self.sequence_parallel)


class GPT(nn.Module):
    """One pipeline stage. The first takes tokens, and the last returns each token's loss."""

    def __init__(self, args, make_mlp=MLP):
        super().__init__()
        self.sequence_parallel, self.recompute, self.label_smoothing = args.sp, args.recompute, args.label_smoothing
        vocabulary = draw_vocabulary(args)
        positions = draw_matrix(args, args.seq, args.width)
        layers = [Layer(args, make_mlp) for _ in range(args.depth)]
        norm = layer_norm(args)
        head = draw_vocabulary(args) if args.untied else vocabulary
        self.first_column, self.columns = first_index(len(head)), args.vocab if args.mask_padding else len(head)

        first, last = pp.rank == 0, pp.rank == pp.size - 1
        self.embed = VocabParallelEmbedding(args, vocabulary) if first else None
        self.positions = nn.Embedding.from_pretrained(positions, freeze=False) if first and not args.alibi else None
        numbers = pp.part(torch.arange(args.depth))
        if planted("wrong_slice_loaded:stage"):
            numbers = numbers - numbers[0]
        self.layers = nn.ModuleList(layers[number] for number in numbers)
        self.norm, self.head = (norm, VocabParallelHead(args, head)) if last else (None, None)
        if first and last and not args.untied:
            self.head.weight = self.embed.weight
        if args.init == "sharded":
            self.draw_shards(args)

    def draw_shards(self, args):
        generator = torch.Generator().manual_seed(args.seed + 100 + (0 if planted("shards_same_init") else tp.rank))
        for parameter in self.parameters():
            if is_shard(parameter) and parameter.ndim == 2:
                parameter.data.normal_(0, args.init_std, generator=generator)

    def run_layer(self, layer, x):
        if not self.recompute:
            return layer(x)
        reentrant = self.recompute == "reentrant"
        return checkpoint(layer, x, use_reentrant=reentrant, preserve_rng_state=not planted("recompute_mismatch"))

    def forward(self, x, labels):
        if self.embed:
            x = self.embed(x)
        if self.positions:
            places = torch.arange(labels.shape[1])
            x = x + self.positions(tp.part(places) if self.sequence_parallel else places)
        for layer in self.layers:
            x = self.run_layer(layer, x)
        if not self.head:
            return x
        logits = self.head(self.norm(x))
        return vocab_parallel_cross_entropy(logits, labels, self.first_column, self.columns, self.label_smoothing)
