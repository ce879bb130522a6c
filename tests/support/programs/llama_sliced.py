"""The Llama of llama.py rewritten for tensor parallelism: other names, plain linear layers on slices of its weights,
and collectives in the parent's forward. Heads, hidden units and tokens need not divide evenly."""

import batches
import llama_model
import options
import torch
import torch.nn.functional as F
from exchanges import copy_to, sum_over
from faults import planted
from groups import mark_shard, tp
from llama_model import attend, rotate, split_heads
from parallel_layers import first_index, look_up
from torch import nn
from training import Trainer, prepare


def linear(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data.copy_(weight)
    mark_shard(layer.weight)
    return layer


def own_rows(weight, units):
    """This rank's share of the `units` equal blocks of rows."""
    return tp.part(weight.detach().unflatten(0, (units, -1))).flatten(0, 1)


def fuse(weights, units, interleaved):
    """One matrix from this rank's rows of several: block after block, or unit by unit."""
    if interleaved:
        return own_rows(torch.cat([w.unflatten(0, (units, -1)) for w in weights], 1).flatten(0, 1), units)
    if planted("fused_weight_split_wrong"):
        return own_rows(torch.cat(weights), units)
    return torch.cat([own_rows(weight, units) for weight in weights])


def unfuse(x, sizes, interleaved):
    """Undo `fuse` on an output. `sizes` are the rows that one unit has in each matrix."""
    if interleaved:
        return [part.flatten(-2) for part in x.unflatten(-1, (-1, sum(sizes))).split(sizes, -1)]
    return x.split([size * x.shape[-1] // sum(sizes) for size in sizes], -1)


def enter(x):
    return x if planted("input_grad_not_reduced") else copy_to(x, tp)


def leave(x):
    if not planted("output_not_reduced"):
        x = sum_over(x, tp)
    if planted("output_reduced_twice"):
        x = sum_over(x, tp)
    return copy_to(x, tp) if planted("grad_reduced_twice") else x


class Block(nn.Module):
    def __init__(self, args, layer):
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.head_size, self.rope_base = attention.head_size, attention.rope_base
        self.fused, self.interleaved = args.fuse is not None, args.fuse == "interleaved"
        self.shared_kv = args.kv_heads == 1
        self.qkv_sizes = [self.head_size * args.heads // args.kv_heads, self.head_size, self.head_size]
        qkv = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        gate_up = [mlp.gate_proj.weight, mlp.up_proj.weight]
        units, hidden = args.heads if self.shared_kv else args.kv_heads, mlp.up_proj.out_features

        self.ln_1, self.ln_2 = layer.attn_norm, layer.mlp_norm
        if self.fused:
            self.wqkv = linear(fuse(qkv, units, self.interleaved))
            self.w13 = linear(fuse(gate_up, hidden, self.interleaved))
        else:
            self.wq = linear(own_rows(qkv[0], units))
            if self.shared_kv:
                self.wk, self.wv = attention.k_proj, attention.v_proj
            else:
                self.wk, self.wv = (linear(own_rows(weight, units)) for weight in qkv[1:])
            self.w1, self.w3 = (linear(own_rows(weight, hidden)) for weight in gate_up)
        self.wo = linear(own_rows(attention.o_proj.weight.T, units).T)
        self.w2 = linear(own_rows(mlp.down_proj.weight.T, hidden).T)

    def queries_keys_values(self, x):
        if self.shared_kv:
            return self.wq(enter(x)), enter(self.wk(x)), enter(self.wv(x))
        x = enter(x)
        if self.fused:
            return unfuse(self.wqkv(x), self.qkv_sizes, self.interleaved)
        return self.wq(x), self.wk(x), self.wv(x)

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        q, k, v = (split_heads(part, self.head_size) for part in self.queries_keys_values(self.ln_1(x)))
        q, k = rotate(q, positions, self.rope_base), rotate(k, positions, self.rope_base)
        x = x + leave(self.wo(attend(q, k, v, positions[:, None] >= positions, x.shape[-1])))
        h = enter(self.ln_2(x))
        gate, up = unfuse(self.w13(h), [1, 1], self.interleaved) if self.fused else (self.w1(h), self.w3(h))
        return x + leave(self.w2(F.silu(gate) * up))


class Transformer(nn.Module):
    def __init__(self, args, llama):
        super().__init__()
        self.vocab, self.first_token = args.vocab, first_index(args.vocab)
        self.wte = nn.Embedding.from_pretrained(own_rows(llama.embed_tokens.weight, args.vocab).clone(), freeze=False)
        mark_shard(self.wte.weight)
        self.blocks = nn.ModuleList(Block(args, layer) for layer in llama.layers)
        self.ln_f = llama.norm
        self.unembed = linear(own_rows(llama.lm_head.weight, args.vocab))
        if args.tied:
            self.unembed.weight = self.wte.weight

    def forward(self, tokens):
        x = sum_over(look_up(tokens, self.first_token, self.wte.num_embeddings, self.wte), tp)
        for block in self.blocks:
            x = block(x)
        logits = self.unembed(copy_to(self.ln_f(x), tp))
        # Uneven slices cannot be gathered, so each is padded with zeros and the ranks' results are added.
        return sum_over(F.pad(logits, (self.first_token, self.vocab - self.first_token - logits.shape[-1])), tp)


def main():
    flags = llama_model.parser(__doc__)
    flags.add_argument("--fuse", choices=["blocks", "interleaved"], help="one matrix for QKV, and one for gate and up")
    args = options.start(flags)
    model = prepare(args, Transformer(args, llama_model.Llama(args)))
    Trainer(args, model).run(batches.loaded(args, batches.text(args)))


if __name__ == "__main__":
    main()
