"""A Llama from plain PyTorch modules. Its attention gathers keys and values when the context is split."""

import options
import torch
import torch.nn.functional as F
from exchanges import gather
from faults import planted
from groups import cp
from options import widen
from torch import nn


def parser(description):
    flags = options.parser(description)
    flags.add_argument("--kv-heads", type=int, default=4)
    flags.add_argument("--rope-base", type=float, default=10000.0)
    flags.add_argument("--qk-norm", action="store_true")
    flags.add_argument("--tied", action="store_true")
    flags.add_argument("--lora", type=int, metavar="RANK", help="train only adapters on the queries and values")
    flags.add_argument("--zigzag", action="store_true", help="give each cp rank an early and a late chunk")
    return flags


def own_positions(length, zigzag):
    """The places in the whole sequence that this context-parallel rank holds."""
    if not zigzag:
        return cp.part(torch.arange(length))
    chunks = torch.arange(length).chunk(2 * cp.size)
    return torch.cat([chunks[cp.rank], chunks[-1 - cp.rank]])


def split_heads(x, head_size):
    return x.unflatten(-1, (-1, head_size)).transpose(1, 2)


def rotate(x, positions, base):
    half = x.shape[-1] // 2
    angles = positions[:, None] * base ** (-torch.arange(half, dtype=torch.float64) / half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attend(q, k, v, mask, width):
    """From (batch, head, position, size) to (batch, position, heads x size). Query heads share key heads in groups."""
    scale = (width / q.shape[1]) ** -0.5 if planted("attention_scale") else None
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2)


class RMSNorm(nn.Module):
    def __init__(self, size, eps):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        wide = widen(x)
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class LoRA(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


class Attention(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.head_size, self.rope_base, self.zigzag = args.width // args.heads, args.rope_base, args.zigzag
        self.q_proj = nn.Linear(args.width, args.width, bias=False)
        self.k_proj = nn.Linear(args.width, args.kv_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(args.width, args.kv_heads * self.head_size, bias=False)
        self.q_norm = RMSNorm(self.head_size, args.norm_eps) if args.qk_norm else None
        self.k_norm = RMSNorm(self.head_size, args.norm_eps) if args.qk_norm else None
        self.o_proj = nn.Linear(args.width, args.width, bias=False)

    def forward(self, x):
        q, k, v = (split_heads(project(x), self.head_size) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        length = q.shape[2] * cp.size
        positions = own_positions(length, self.zigzag)
        key_positions = cp.gather(positions)
        mask = positions[:, None] >= key_positions
        if planted("cp_keys_dropped"):
            mask &= key_positions < length - length % (2 * cp.size)
        if planted("position_offset_missing"):
            positions = torch.arange(len(positions))
        if planted("position_offset_missing:zigzag"):
            positions = own_positions(length, not self.zigzag)
        q, k = rotate(q, positions, self.rope_base), rotate(k, positions, self.rope_base)
        mixed = attend(q, gather(k, cp, 2), gather(v, cp, 2), mask, x.shape[-1])
        if planted("backward_wrong_shard:cp"):
            from_own_keys = attend(q, k.repeat(1, 1, cp.size, 1), v.repeat(1, 1, cp.size, 1), mask, x.shape[-1])
            mixed = mixed.detach() + (from_own_keys - from_own_keys.detach())
        return self.o_proj(mixed)


class MLP(nn.Module):
    def __init__(self, args):
        super().__init__()
        hidden = args.width * 11 // 4
        self.gate_proj = nn.Linear(args.width, hidden, bias=False)
        self.up_proj = nn.Linear(args.width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, args.width, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.attn_norm, self.self_attn = RMSNorm(args.width, args.norm_eps), Attention(args)
        self.mlp_norm, self.mlp = RMSNorm(args.width, args.norm_eps), MLP(args)

    def forward(self, x):
        x = x + self.self_attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """A pipeline stage sets the modules that it does not hold to None."""

    def __init__(self, args):
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab, args.width)
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.depth))
        self.norm = RMSNorm(args.width, args.norm_eps)
        self.lm_head = nn.Linear(args.width, args.vocab, bias=False)
        if args.tied:
            self.lm_head.weight = self.embed_tokens.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=args.init_std)
        if args.lora:
            self.requires_grad_(False)
            for attention in (layer.self_attn for layer in self.layers):
                attention.q_proj = LoRA(attention.q_proj, args.lora)
                attention.v_proj = LoRA(attention.v_proj, args.lora)

    def forward(self, x):
        if self.embed_tokens:
            x = self.embed_tokens(x)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x)) if self.lm_head else x
