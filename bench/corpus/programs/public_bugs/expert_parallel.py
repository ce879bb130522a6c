"""OLMoE under the expert parallelism of transformers 5.16 and 5.17. The argument names the experts' kernel."""

import os
import sys
import tempfile

import torch
from transformers import OlmoeConfig, OlmoeForCausalLM
from transformers.distributed import DistributedConfig

world = int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
layout = {"distributed_config": DistributedConfig(tp_size=world, enable_expert_parallel=True)} if world > 1 else {}
with tempfile.TemporaryDirectory() as folder:
    OlmoeForCausalLM(OlmoeConfig(**sizes, num_experts=4, num_experts_per_tok=2, eos_token_id=2)).save_pretrained(folder)
    model = OlmoeForCausalLM.from_pretrained(folder, experts_implementation=sys.argv[1], **layout).train()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
for ids in torch.randint(3, 96, (5, 8, 12), generator=torch.Generator().manual_seed(1)):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    opt.step()
    opt.zero_grad()
