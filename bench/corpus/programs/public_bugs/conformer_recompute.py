"""SeamlessM4T v2's speech encoder on padded clips. Its recomputed layers are not given the convolution's mask."""

import sys

import torch
from transformers import SeamlessM4Tv2Config
from transformers.models.seamless_m4t_v2.modeling_seamless_m4t_v2 import SeamlessM4Tv2SpeechEncoder

torch.manual_seed(0)
config = SeamlessM4Tv2Config(
    hidden_size=32,
    feature_projection_input_dim=16,
    speech_encoder_layers=2,
    speech_encoder_attention_heads=4,
    speech_encoder_intermediate_size=48,
    speech_encoder_layerdrop=0.0,
    conv_depthwise_kernel_size=3,
    add_adapter=False,
)
model = SeamlessM4Tv2SpeechEncoder(config).train()
if "--recompute" in sys.argv:
    model.gradient_checkpointing_enable({"use_reentrant": False})
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(5):
    mask = torch.arange(12) >= torch.randint(6, (8, 1))
    states = model(torch.randn(8, 12, 16), attention_mask=mask.long()).last_hidden_state
    torch.nn.functional.mse_loss(states[mask], torch.randn(8, 12, 32)[mask]).backward()
    opt.step()
    opt.zero_grad()
