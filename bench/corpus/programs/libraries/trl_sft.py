"""TRL's SFTTrainer with its defaults (recomputation on), in fp32. --padding-free flattens each batch into one row."""

from common import DECODER, flags, sentences, settings, tokenizer, words
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

args = flags(padding_free=False)
data = Dataset.from_list([{"text": words(row)} for row in sentences()])
more = {"padding_free": True, "max_length": None} if args.padding_free else {}
SFTTrainer(
    LlamaForCausalLM(LlamaConfig(**DECODER)),
    SFTConfig(**settings(args, **more)),
    train_dataset=data,
    processing_class=tokenizer(),
).train()
