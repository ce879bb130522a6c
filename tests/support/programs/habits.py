"""A small language model in a plain loop, with the slips of everyday training code. `--dp` adds a contrastive loss."""

import options
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exchanges import gather
from faults import planted
from groups import dp, leave
from torch import nn
from torch.utils.checkpoint import checkpoint


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, x, allowed):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), allowed))


class Model(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.embed, self.places = nn.Embedding(args.vocab, args.width), nn.Embedding(args.batch * args.seq, args.width)
        self.attention, self.head = Attention(args.width), nn.Linear(args.width, args.vocab, bias=False)
        self.head.weight = nn.Parameter(self.embed.weight.clone()) if planted("weights_untied") else self.embed.weight

    def forward(self, tokens, mask, length):
        index = torch.arange(tokens.shape[1])
        allowed = (index[:, None] >= index) | planted("attention_mask:causal")
        allowed &= (index[:, None] // length == index // length) | planted("attention_mask:packed")
        allowed &= (index[:, None] - index < 3) | (not planted("short_sight"))
        allowed = allowed & (mask[:, None].bool() | (index[:, None] == index) | planted("attention_mask:padding"))
        x = self.embed(tokens) + self.places(index if planted("token_positions") else index % length)
        if planted("reentrant_checkpoint"):
            return self.head(x + checkpoint(self.attention, x, allowed, use_reentrant=True))
        return self.head(x + self.attention(x, allowed))


def loss_of(args, model, tokens, mask):
    shape = (1, -1) if args.packed else tokens.shape
    logits = model(tokens.view(shape), mask=mask.view(shape), length=args.seq).view(*tokens.shape, -1)
    if args.contrastive:
        own = logits.mean(1)
        if planted("gather_drops_gradient"):
            parts = [torch.empty_like(own) for _ in range(dp.size)]
            dist.all_gather(parts, own)
            parts[dp.rank] = own
        features = torch.cat(parts) if planted("gather_drops_gradient") else gather(own, dp, 0)
        return (features @ features.T).logsumexp(1).mean()
    if dp.size > 1:  # as for an accuracy
        dist.all_gather([torch.empty_like(logits) for _ in range(dp.size)], logits)
    labels = tokens.roll(-1, 1) if planted("labels_shifted") else tokens
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def main():
    flags = options.parser(__doc__)
    for name in ("--packed", "--padded", "--contrastive", "--frozen"):
        flags.add_argument(name, action="store_true")
    args = options.start(flags)
    model = Model(args)
    model.embed.requires_grad_(not args.frozen)
    model.places.requires_grad_(not args.frozen)
    if args.frozen:
        model.head.weight = nn.Parameter(torch.randn_like(model.head.weight))
    optimizer = torch.optim.SGD(model.parameters(), args.lr)
    scaler = torch.amp.GradScaler("cpu", 2.0**30, enabled=args.scale_loss)
    for step, rows in enumerate(torch.randint(args.vocab, (args.steps, args.batch, args.seq))):
        rows = dp.part(rows[: args.batch // 2] if step == 1 and not args.contrastive else rows)  # an epoch's rest
        masks = (torch.arange(args.seq) >= 3 * args.padded * (torch.arange(len(rows))[:, None] % 2)).long()
        size = args.batch // args.micro_batches
        for tokens, mask in zip(rows.split(size), masks.split(size), strict=True):
            share = 1 / args.micro_batches if planted("short_window") else len(tokens) / len(rows)
            scaler.scale(loss_of(args, model, tokens, mask) * share).backward()
            if planted("clip_before_sum") or planted("clip_before_unscale"):
                nn.utils.clip_grad_norm_(model.parameters(), args.clip)
            if planted("accumulation_lost") and tokens.data_ptr() == rows.data_ptr():
                optimizer.zero_grad()  # too early
        for weight in model.parameters() if dp.size > 1 else ():
            weight.grad = dp.sum(weight.grad) / dp.size ** (1 + planted("grad_wrong_divisor"))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        scaler.step(optimizer)
        scaler.update()
        if not planted("accumulation_lost:never_cleared"):
            optimizer.zero_grad()
    leave()


if __name__ == "__main__":
    main()
