"""GPT-2 under Trainer, with its default dropout."""

from common import VOCAB, causal_batch, flags, sentences, train
from transformers import GPT2Config, GPT2LMHeadModel

args = flags(checkpoint=False, attention="sdpa")
config = GPT2Config(
    vocab_size=VOCAB,
    n_embd=32,
    n_layer=2,
    n_head=4,
    n_positions=64,
    bos_token_id=1,
    eos_token_id=2,
    attn_implementation=args.attention,
)
train(args, GPT2LMHeadModel(config), sentences(), causal_batch, activation_checkpointing=args.checkpoint)
