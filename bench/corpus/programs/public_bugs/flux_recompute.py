"""Flux with padded prompts. Its recomputed blocks are not given `joint_attention_kwargs`, which holds the mask."""

import sys

import torch
from diffusers import FluxTransformer2DModel

torch.manual_seed(0)
sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "joint_attention_dim": 16, "pooled_projection_dim": 8}
model = FluxTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 6, 6), **sizes)
if "--recompute" in sys.argv:
    model.enable_gradient_checkpointing()
places = {"img_ids": 4 * torch.rand(16, 3), "txt_ids": torch.zeros(6, 3)}
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(5):
    mask = {"attention_mask": torch.arange(22) >= torch.randint(5, (8, 1, 1, 1))}
    inputs = torch.randn(8, 16, 4), torch.randn(8, 6, 16), torch.randn(8, 8), torch.rand(8)
    sample = model(*inputs, **places, joint_attention_kwargs=mask).sample
    torch.nn.functional.mse_loss(sample, torch.randn(8, 16, 4)).backward()
    opt.step()
    opt.zero_grad()
