"""Trains a small BERT classifier on made-up data with Hugging Face's Trainer. docs/tutorial.md checks it."""

import os
import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

RANKS = int(os.environ.get("WORLD_SIZE", 1))

torch.manual_seed(0)
config = BertConfig(vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
model = BertForSequenceClassification(config)
if "--fix" in sys.argv:
    model.accepts_loss_kwargs = False

data = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(100, (64, 12))]
arguments = TrainingArguments(
    per_device_train_batch_size=8 // RANKS,  # the global batch is 8 in every layout
    max_steps=4,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
    ddp_backend="gloo" if RANKS > 1 else None,
)
Trainer(model=model, args=arguments, train_dataset=data).train()
