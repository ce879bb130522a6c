"""A Llama learns from a wider one under Trainer. --window gives the teacher's attention a mask that is too short."""

import torch
import torch.nn.functional as F
from common import DECODER, causal_batch, flags, sentences, train
from transformers import LlamaConfig, LlamaForCausalLM, Trainer

args = flags(eager=False, window=False, other_teacher=False, data_seed=0)
student = LlamaForCausalLM(LlamaConfig(**DECODER))
torch.manual_seed(2 if args.other_teacher else 1)
wide = DECODER | {"hidden_size": 64, "initializer_range": 0.1}
teacher = LlamaForCausalLM(LlamaConfig(**wide, attn_implementation="eager" if args.eager else "sdpa")).eval()


class Distiller(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = inputs["input_ids"]
        near = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril().triu(-3)[None, None]
        with torch.no_grad():
            taught = teacher(ids, attention_mask=near if args.window else None).logits.log_softmax(-1)
        guessed = model(input_ids=ids).logits.log_softmax(-1)
        return F.kl_div(guessed, taught, log_target=True, reduction="batchmean")


args.mean_loss = True
train(args, student, sentences(low=12, high=13), causal_batch, Distiller, data_seed=args.data_seed)
