"""BERT masked LM under Trainer: default dropout, and the stock collator, which draws the masks."""

from common import VOCAB, flags, sentences, tokenizer, train
from transformers import BertConfig, BertForMaskedLM, DataCollatorForLanguageModeling

args = flags(masked_once=False)
config = BertConfig(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=64,
)
model, data = BertForMaskedLM(config), [{"input_ids": row} for row in sentences()]
collate = DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3)
if args.masked_once:
    masked = collate(data)
    data, collate = [{key: rows[at] for key, rows in masked.items()} for at in range(len(data))], None
train(args, model, data, collate)
