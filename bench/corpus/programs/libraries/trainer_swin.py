"""Swin under Trainer, with its default stochastic depth (drop-path). Windows fold into the batch axis."""

import torch
from common import flags, train
from transformers import SwinConfig, SwinForImageClassification

args = flags(drop_path=0.1)
data = [{"pixel_values": torch.randn(3, 32, 32), "labels": i % 5} for i in range(64)]
config = SwinConfig(
    image_size=32,
    patch_size=4,
    embed_dim=16,
    depths=[2, 2],
    num_heads=[2, 4],
    window_size=4,
    num_labels=5,
    drop_path_rate=args.drop_path,
)
train(args, SwinForImageClassification(config), data)
