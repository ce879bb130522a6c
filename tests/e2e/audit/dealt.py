"""dealt.py STYLE...: three micro-batches of padded rows, with a loss that the program masks itself."""

import sys

import torch
from torch import nn
from torch.nn.utils import rnn

STYLES = set(sys.argv[1:])
VOCAB, WIDTH, ROWS, LENGTH, PARTS = 30, 16, 6, 12, 1 if "one_part" in STYLES else 3


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(LENGTH, WIDTH))

    def forward(self, x):
        return x + (self.table[: len(x), None] if "along_the_batch" in STYLES else self.table[: x.shape[1]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions, self.drop = nn.Embedding(VOCAB, WIDTH), Positions(), nn.Dropout(0.1)
        self.mixer, self.head = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, VOCAB)
        self.norm = nn.BatchNorm1d(LENGTH) if "batch_norm" in STYLES else nn.LayerNorm(WIDTH)
        self.memory = None

    def forward(self, tokens, lengths):
        x = self.drop(self.positions(self.embed(tokens)))
        if "drawn" in STYLES:  # for each row but the first, which is the control
            x = x * torch.cat([torch.ones(1, 1, 1), torch.rand(len(x) - 1, 1, 1)])
        if "sorted" in STYLES:
            x = rnn.pad_packed_sequence(self.mixer(rnn.pack_padded_sequence(x, lengths, True))[0], True, 0, LENGTH)[0]
        else:
            x, last = self.mixer(x, self.memory)
            self.memory = last.detach() if "memory" in STYLES else None
        self.balance = x.softmax(-1).mean((0, 1)).square().sum()
        return self.head(self.norm(x))


def loss_of(model, text, lengths, count, total, is_last):
    text = text[:, : lengths.max() + 1] if "widths" in STYLES else text
    logits, mask = model(text[:, :-1], lengths), torch.arange(text.shape[1] - 1) < lengths[:, None]
    if "widths" in STYLES:
        summed = (nn.functional.cross_entropy(logits.transpose(1, 2), text[:, 1:], reduction="none") * mask).sum()
    else:
        summed = -(logits.log_softmax(-1).gather(-1, text[:, 1:, None])[..., 0] * mask).sum()
    if "means" in STYLES:
        return summed / mask.sum() / PARTS
    if "counted_before" in STYLES:
        return summed / mask.sum() * count / total
    if "root" in STYLES:
        return (summed / total).sqrt()
    if "contrastive" in STYLES:
        return -(logits[:, 0] @ logits[:, 1].T).log_softmax(-1).diagonal().mean() / PARTS
    return summed / total * (PARTS if is_last and "last_undivided" in STYLES else 1) + model.balance / PARTS


def main():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        sizes = (torch.randint(2, LENGTH - 3 * part, (ROWS,)).sort(descending=True)[0] for part in range(PARTS))
        parts = [(torch.randint(VOCAB, (ROWS, LENGTH + 1)), lengths, int(lengths.sum())) for lengths in sizes]
        for part in parts:
            loss_of(model, *part, sum(count for *_, count in parts), part is parts[-1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


main()
