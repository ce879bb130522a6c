"""Text to image in a frozen VAE's latents, with a frozen text encoder and an EMA, under Accelerate."""

import torch
from accelerate import Accelerator
from common import BATCH, RANK, VOCAB, WORLD, flags
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from diffusers.utils.torch_utils import randn_tensor
from torch.utils.data import DataLoader, TensorDataset
from transformers import CLIPTextConfig, CLIPTextModel

args = flags(no_grad=False, unscaled=False, recompute=False, noise_by_row=False)
sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
vae = AutoencoderKL(down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **sizes)
text = CLIPTextModel(
    CLIPTextConfig(vocab_size=VOCAB, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
)
unet = UNet2DConditionModel(
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    cross_attention_dim=16,
    attention_head_dim=2,
    **sizes,
)
if args.recompute:
    unet.enable_gradient_checkpointing()
frozen_type = torch.bfloat16 if args.bf16 else torch.float32
for frozen in (vae, text):
    frozen.requires_grad_(False).to(frozen_type)
schedule, ema = DDPMScheduler(), EMAModel(unet.parameters())
data = TensorDataset(torch.randn(48, 3, 16, 16), torch.randint(3, VOCAB, (48, 6)))
loader = DataLoader(data, BATCH // WORLD // args.accum)
optimizer = torch.optim.AdamW(unet.parameters(), 1e-3)
accelerator = Accelerator(
    cpu=True, gradient_accumulation_steps=args.accum, mixed_precision="bf16" if args.bf16 else "no"
)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)

torch.manual_seed(1 + RANK)
for pictures, captions in loader:
    with accelerator.accumulate(unet):
        with torch.set_grad_enabled(not args.no_grad):
            own = [torch.Generator().manual_seed(hash(tuple(row)) % 2**31) for row in captions.tolist()]
            latents = vae.encode(pictures.to(frozen_type)).latent_dist.sample(own if args.noise_by_row else None)
            context = text(captions, return_dict=False)[0]
        latents = latents * (1 if args.unscaled else vae.config.scaling_factor)
        noise = torch.randn_like(latents)
        times = torch.randint(0, schedule.config.num_train_timesteps, (len(latents),))
        if args.noise_by_row:
            noise, times = randn_tensor(noise.shape, own, dtype=noise.dtype), captions[:, 0] * 10
        guess = unet(schedule.add_noise(latents, noise, times), times, context).sample
        accelerator.backward(torch.nn.functional.mse_loss(guess.float(), noise.float()))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        ema.step(unet.parameters())
