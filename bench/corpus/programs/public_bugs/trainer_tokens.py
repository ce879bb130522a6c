"""A tiny Llama under the Trainer, on rows of unequal length. The global batch is always 8."""

import argparse
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

p = argparse.ArgumentParser()
p.add_argument("--accum", type=int, default=1)
a = p.parse_args()
world = int(os.environ.get("WORLD_SIZE", 1))

torch.manual_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=32,
        use_cache=False,
    )
)
rows = []
for _ in range(48):
    ids = torch.randint(1, 96, (16,))
    labels = ids.clone()
    labels[: int(torch.randint(1, 14, ()))] = -100
    rows.append({"input_ids": ids, "labels": labels})

args = TrainingArguments(
    "out",
    per_device_train_batch_size=8 // a.accum // world,
    gradient_accumulation_steps=a.accum,
    max_steps=5,
    learning_rate=1e-3,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
    ddp_backend="gloo" if world > 1 else None,
)
Trainer(model=model, args=args, train_dataset=rows).train()
