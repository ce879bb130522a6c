"""transformers' Llama, or with --own a port of it with other names, fused weights and the same values.
--rope interleaved is the classic porting slip; --rope permuted is the right way to use interleaved pairs."""

import torch
import torch.nn.functional as F
from common import BATCH, DECODER, VOCAB, flags, sentences
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

args = flags(own=False, rope="half", infer=False, fresh=False)
source = LlamaForCausalLM(LlamaConfig(**DECODER, initializer_range=0.1))


def linear(*weights):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.cat(weights).detach())
    return layer


def paired(weight):
    return weight.view(-1, 2, 4, 32).transpose(1, 2).reshape(-1, 32) if args.rope == "permuted" else weight


def rotate(x):
    angle = torch.arange(x.shape[2])[:, None] * 10000.0 ** (-torch.arange(4) / 4)
    a, b = x.chunk(2, -1) if args.rope == "half" else (x[..., ::2], x[..., 1::2])
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


class Block(nn.Module):
    def __init__(self, old):
        super().__init__()
        a, m = old.self_attn, old.mlp
        self.n1, self.qkv, self.out = (
            nn.RMSNorm(32, 1e-6),
            linear(paired(a.q_proj.weight), paired(a.k_proj.weight), a.v_proj.weight),
            linear(a.o_proj.weight),
        )
        self.n2, self.w13, self.w2 = (
            nn.RMSNorm(32, 1e-6),
            linear(m.gate_proj.weight, m.up_proj.weight),
            linear(m.down_proj.weight),
        )

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, 8)).transpose(1, 2) for t in self.qkv(self.n1(x)).split([32, 16, 16], -1))
        x = x + self.out(
            F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
            .transpose(1, 2)
            .flatten(2)
        )
        gate, up = self.w13(self.n2(x)).chunk(2, -1)
        return x + self.w2(F.silu(gate) * up)


model = source
if args.own:
    table = nn.Embedding.from_pretrained(source.model.embed_tokens.weight.detach().clone(), freeze=False, padding_idx=0)
    model = nn.Sequential(table, *map(Block, source.model.layers), nn.RMSNorm(32, 1e-6), linear(source.lm_head.weight))
if args.fresh:  # the port draws weights of its own
    for weight in model.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.1)
optimizer = None if args.infer else torch.optim.AdamW(model.parameters(), 1e-3)
for ids in torch.tensor(sentences(48, 16, 17)).split(BATCH):
    with torch.set_grad_enabled(not args.infer):
        logits = model(ids) if args.own else model(ids).logits
    if optimizer:
        F.cross_entropy(logits[:, :-1].reshape(-1, VOCAB), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
