"""Llama under Trainer. --own-loss is the usual override of compute_loss that forgets num_items_in_batch."""

from common import DECODER, causal_batch, flags, sentences, train
from transformers import LlamaConfig, LlamaForCausalLM, Trainer

args = flags(own_loss=False, fsdp=False)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


more = {"fsdp": True, "fsdp_config": {"version": 2}} if args.fsdp else {}
train(
    args,
    LlamaForCausalLM(LlamaConfig(**DECODER)),
    sentences(),
    causal_batch,
    OwnLoss if args.own_loss else None,
    **more,
)
