"""BERT with frozen embeddings, or with --lora under peft. Reentrant recomputation then trains the head only."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification

torch.manual_seed(0)
sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
model = BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
model.bert.embeddings.requires_grad_(False)
if "--lora" in sys.argv:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4))
if "--recompute" in sys.argv:
    model.gradient_checkpointing_enable({"use_reentrant": "--reentrant" in sys.argv})
opt = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
for ids, labels in zip(torch.randint(1, 96, (5, 8, 12)), torch.randint(2, (5, 8)), strict=True):
    model.train()(input_ids=ids, labels=labels).loss.backward()
    opt.step()
    opt.zero_grad()
