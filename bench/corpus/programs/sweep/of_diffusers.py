"""Denoisers and autoencoders of diffusers. The noise and the time steps are part of the batch."""

import diffusers
import torch
import torch.nn.functional as F

IMAGE, VIDEO, TEXT = (4, 8, 8), (4, 2, 8, 8), {"encoder_hidden_states": (6, 16)}
UNET = {
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "in_channels": 4,
    "out_channels": 4,
}
CODEC = UNET | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
DIT = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "in_channels": 4, "out_channels": 4}
JOINT = DIT | {"joint_attention_dim": 16, "pooled_projection_dim": 8}
# The class, its sizes, the shape of a sample, and those of the conditions.
ARCHITECTURES = {
    "unet": (
        "UNet2DModel",
        UNET | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("UpBlock2D",) * 2},
        IMAGE,
        {},
    ),
    "unet_text": (
        "UNet2DConditionModel",
        UNET
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
        | {"cross_attention_dim": 16, "attention_head_dim": 2},
        IMAGE,
        TEXT,
    ),
    "vae": ("AutoencoderKL", CODEC, IMAGE, None),
    "pixart": (
        "PixArtTransformer2DModel",
        DIT | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16},
        IMAGE,
        TEXT,
    ),
    "sana": (
        "SanaTransformer2DModel",
        DIT
        | {"sample_size": 8, "patch_size": 2, "cross_attention_dim": 32, "caption_channels": 16}
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16},
        IMAGE,
        TEXT,
    ),
    "sd3": (
        "SD3Transformer2DModel",
        JOINT | {"sample_size": 8, "caption_projection_dim": 32, "pos_embed_max_size": 8},
        IMAGE,
        TEXT | {"pooled_projections": (8,)},
    ),
    "flux": (
        "FluxTransformer2DModel",
        JOINT | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
        (16, 4),
        TEXT | {"pooled_projections": (8,)},
    ),
    "wan": ("WanTransformer3DModel", DIT | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 48}, VIDEO, TEXT),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        DIT
        | {"text_embed_dim": 16, "time_embed_dim": 16, "max_text_seq_length": 6}
        | {"sample_height": 8, "sample_width": 8, "sample_frames": 5},
        (2, 4, 8, 8),
        TEXT,
    ),
}


def build(args):
    name, sizes, shape, conditions = ARCHITECTURES[args.architecture]
    model = getattr(diffusers, name)(**sizes)
    if args.eager:
        model.set_attn_processor(diffusers.models.attention_processor.AttnProcessor())
    if args.recompute:
        model.enable_gradient_checkpointing()
    places = {"img_ids": 4 * torch.rand(16, 3), "txt_ids": torch.zeros(6, 3)} if args.architecture == "flux" else {}

    def draw(rows):
        batch = {key: torch.randn(rows, *size) for key, size in {"clean": shape, "noise": shape}.items()}
        if conditions is not None:
            batch |= {key: torch.randn(rows, *size) for key, size in conditions.items()}
            batch["timestep"] = torch.randint(1, 100, (rows,))
        return batch

    def loss_of(model, rows):
        clean, noise = rows.pop("clean"), rows.pop("noise")
        return F.mse_loss(model(clean + noise / 2, **rows, **places).sample, noise)

    return model, draw, loss_of
