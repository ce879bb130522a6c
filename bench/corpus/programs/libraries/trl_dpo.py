"""TRL 0.13's DPOTrainer, which computes a loss of its own."""

import copy

from common import DECODER, flags, sentences, settings, tokenizer, words
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

args = flags()
texts = (map(words, sentences(low=6, high=7, seed=seed)) for seed in range(3))
data = Dataset.from_dict(dict(zip(("prompt", "chosen", "rejected"), map(list, texts), strict=True)))
model = LlamaForCausalLM(LlamaConfig(**DECODER))
DPOTrainer(
    model, copy.deepcopy(model), DPOConfig(**settings(args)), train_dataset=data, processing_class=tokenizer()
).train()
