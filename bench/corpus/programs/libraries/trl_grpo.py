"""TRL's GRPOTrainer: it samples completions, scores them, and stays near a frozen copy of the policy."""

import tempfile

import torch
from common import DECODER, flags, sentences, settings, tokenizer, words
from datasets import Dataset
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

args = flags(recompute=False, draws_by_row=False)


def draw_by_row(chances, num_samples):
    """A prompt's four completions are neighbours under any layout."""
    return torch.searchsorted(chances.cumsum(-1), (torch.arange(len(chances))[:, None] % 4 + 0.3) / 4)


if args.draws_by_row:
    torch.multinomial = draw_by_row
with tempfile.TemporaryDirectory() as folder:  # the trainer loads its reference from the policy's folder
    LlamaForCausalLM(LlamaConfig(**DECODER)).save_pretrained(folder)
    options = settings(
        args, num_generations=4, max_completion_length=6, beta=0.1, gradient_checkpointing=args.recompute
    )
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(folder),
        lambda completions, **_: [float(len(text)) for text in completions],
        GRPOConfig(**options),
        Dataset.from_dict({"prompt": list(map(words, sentences(low=5, high=6)))}),
        processing_class=tokenizer(),
    )
trainer.train()
