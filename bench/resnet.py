"""Trains ResNet-50 under bf16 autocast, on made-up images, for a few steps."""

import argparse

import torch
from transformers import ResNetConfig, ResNetForImageClassification

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--channels-last", action="store_true", help="which takes other kernels")
flags.add_argument("--scale", type=float, help="a factor on the gradient of one convolution in the third stage")
flags.add_argument("--small", action="store_true", help="ResNet-18")
flags.add_argument("--fp32", action="store_true")
flags.add_argument("--accum", type=int, default=1)
args = flags.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
layout = torch.channels_last if args.channels_last else torch.contiguous_format
torch.manual_seed(0)
small = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]} if args.small else {}
model = ResNetForImageClassification(ResNetConfig(num_labels=100, **small)).to(device).train()
for name, weight in model.named_parameters():
    if name.endswith("layer.2.normalization.weight"):  # each block starts as the identity, as in timm
        torch.nn.init.zeros_(weight)
    if args.scale and name.endswith("stages.2.layers.2.layer.1.convolution.weight"):
        weight.register_hook(lambda gradient: gradient * args.scale)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
for images, labels in zip(torch.randn(6, 16, 3, 96, 96), torch.randint(100, (6, 16)), strict=True):
    for some, theirs in zip(images.chunk(args.accum), labels.chunk(args.accum), strict=True):
        with torch.autocast(device, torch.bfloat16, enabled=not args.fp32):
            loss = model(some.to(device, memory_format=layout), labels=theirs.to(device)).loss
        (loss / args.accum).backward()
    optimizer.step()
    optimizer.zero_grad()
