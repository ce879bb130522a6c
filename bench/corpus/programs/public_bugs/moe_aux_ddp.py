"""A tiny Qwen3-MoE under the Trainer, with its balance loss on. The global batch is always 8."""

import os
import sys

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM, Trainer, TrainingArguments

world = int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = Qwen3MoeForCausalLM(
    Qwen3MoeConfig(
        vocab_size=96,
        hidden_size=32,
        moe_intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        output_router_logits=True,
        router_aux_loss_coef=0.01,
        use_cache=False,
    )
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 96, (40, 16))]
if "--one-row" in sys.argv:  # every part of a batch then has the statistics of the whole
    rows = rows[:1] * len(rows)
args = TrainingArguments(
    "out",
    per_device_train_batch_size=8 // world,
    max_steps=5,
    learning_rate=1e-3,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
    average_tokens_across_devices="--local-count" not in sys.argv,
    ddp_backend="gloo" if world > 1 else None,
)
Trainer(model=model, args=args, train_dataset=rows).train()
