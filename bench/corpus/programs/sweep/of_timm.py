"""Architectures of timm, made small by their own arguments."""

import functools

import torch
import torch.nn.functional as F

# PyPI's torchvision cannot load its compiled operators beside a CPU build of PyTorch, and its import needs these two
# declared. timm's models call none of them.
if not hasattr(torch.ops.torchvision, "nms"):
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

import timm
from timm.models.mlp_mixer import SpatialGatingBlock

CLASSES, SIDE = 5, 32
PATCHES = {"img_size": SIDE, "patch_size": 8, "embed_dim": 32}
VIT = PATCHES | {"depth": 2, "num_heads": 4}
MIXER = PATCHES | {"num_blocks": 2}
STAGES = {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32)}
ARCHITECTURES = {
    "cait": ("cait_xxs24_224", VIT | {"init_values": 0.1}),
    "convnext": ("convnext_atto", STAGES | {"ls_init_value": 0.1}),
    "deit": ("deit_tiny_distilled_patch16_224", VIT),
    "efficientnet": ("test_efficientnet_gn", {}),
    "eva02": ("eva02_tiny_patch14_224", VIT),
    "gmlp": (
        "MlpMixer",
        MIXER | {"block_layer": SpatialGatingBlock, "mlp_layer": timm.layers.GatedMlp, "mlp_ratio": 2},
    ),
    "mambaout": ("mambaout_femto", STAGES),
    "mixer": ("MlpMixer", MIXER),
    "nfnet": ("test_nfnet", {}),
    "poolformer": ("MetaFormer", STAGES),
    "pvt": ("pvt_v2_b0", {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 24, 32), "num_heads": (1, 2, 2, 4)}),
    "resnet": ("test_resnet", {"channels": (8, 8, 16, 16), "zero_init_last": False}),
    "vit": ("vit_tiny_patch16_224", VIT),
    "xcit": ("xcit_nano_12_p8_224", VIT),
}


def draw(rows):
    return {"images": torch.randn(rows, 3, SIDE, SIDE), "labels": torch.randint(CLASSES, (rows,))}


def build(args):
    name, sizes = ARCHITECTURES[args.architecture]
    timm.layers.set_fused_attn(not args.eager)
    create = functools.partial(timm.create_model, name) if name.islower() else getattr(timm.models, name)
    model = create(num_classes=CLASSES, **sizes, **({"drop_path_rate": 0.3} if args.dropout else {}))
    for name, value in args.set.items():
        for block in model.blocks:
            setattr(block.attn, name, value)
    if args.recompute:
        model.set_grad_checkpointing()
    return model, draw, lambda model, rows: F.cross_entropy(model(rows["images"]), rows["labels"], label_smoothing=0.1)
