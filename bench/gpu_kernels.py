"""gpu_kernels.py KIND: a healthy program on kernels that only a GPU has, or that add in another order each time."""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

DEVICE, KIND = "cuda" if torch.cuda.is_available() else "cpu", sys.argv[1]
WORDS, WIDTH, ROWS, LENGTH = 200, 128, 16, 256


class Convolutions(nn.Sequential):
    def __init__(self):
        first = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.1)
        last = nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(32, 8, 1)
        super().__init__(*first, nn.Conv2d(32, 32, 3, padding=1), nn.GELU(), *last)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        if KIND == "recurrent":
            self.mixer = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.2, batch_first=True)
        else:
            self.mixer, self.router = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 4)
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def attend(self, x):
        q, k, v = self.mixer(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        return x + mixed.transpose(1, 2).flatten(2)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if KIND == "recurrent":
            return self.head(self.mixer(x)[0]).transpose(1, 2)
        x = checkpoint(self.attend, x, use_reentrant=False).flatten(0, 1)
        scores, choices = self.router(x).softmax(-1).topk(2)
        rows, slots = zip(*(torch.where(choices == number) for number in range(4)), strict=True)
        parts = [expert(x[r]) * scores[r, s, None] for expert, r, s in zip(self.experts, rows, slots, strict=True)]
        x = x.index_add(0, torch.cat(rows), torch.cat(parts).to(x.dtype))
        return self.head(x).unflatten(0, tokens.shape).transpose(1, 2)


def batch():
    if KIND == "convolutions":
        return torch.randn(ROWS, 3, 32, 32, device=DEVICE), torch.randint(8, (ROWS, 32, 32), device=DEVICE)
    text = torch.randint(WORDS, (ROWS, LENGTH + 1), device=DEVICE)
    return text[:, :-1], text[:, 1:]


torch.manual_seed(0)
torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
model = (Convolutions() if KIND == "convolutions" else Language()).to(DEVICE)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(DEVICE, 1024)
for _ in range(10):
    for _ in range(2):
        given, wanted = batch()
        with torch.autocast(DEVICE, torch.float16):
            scaler.scale(functional.cross_entropy(model(given), wanted) / 2).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
