"""A classifier under DeepSpeed. The global batch is always 16."""

import argparse

import deepspeed
import torch
from ds_ranks import start_ranks
from torch import nn

p = argparse.ArgumentParser()
p.add_argument("--stage", type=int, default=0)
p.add_argument("--accum", type=int, default=1)
p.add_argument("--bf16", action="store_true")
p.add_argument("--fp32-accum", action="store_true")
p.add_argument("--by-hand", action="store_true", help="accumulate without telling DeepSpeed")
p.add_argument("--muon", action="store_true")
p.add_argument("--all-reduce", action="store_true", help="in place of a reduce-scatter")
p.add_argument("--forgets", action="store_true", help="Muon's momentum, after each step")
a = p.parse_args()

world, rank = start_ranks()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
xs, ys = torch.randn(5, 16, 16), torch.randint(8, (5, 16))
config = {
    "train_micro_batch_size_per_gpu": 16 // world // a.accum,
    "gradient_accumulation_steps": 1 if a.by_hand else a.accum,
    "zero_optimization": {"stage": a.stage, "reduce_scatter": not a.all_reduce},
    "bf16": {"enabled": a.bf16},
    "gradient_clipping": 1.0,
}
if a.fp32_accum:
    config["data_types"] = {"grad_accum_dtype": "fp32"}
if a.muon:
    torch.compiler.set_stance("force_eager")
    config |= {"optimizer": {"type": "Muon", "params": {"lr": 1e-2, "torch_adam": True}}, "gradient_clipping": 0.0}
opt = None if a.muon else torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=opt, model_parameters=model.parameters(), config=config)
start = model[0].weight.detach().float().clone()
for x, y in zip(xs.bfloat16() if a.bf16 else xs, ys, strict=False):
    for xi, yi in zip(x.chunk(world)[rank].chunk(a.accum), y.chunk(world)[rank].chunk(a.accum), strict=False):
        loss = nn.functional.cross_entropy(engine(xi).float(), yi)
        engine.backward(loss / a.accum if a.by_hand else loss)
        if not a.by_hand:
            engine.step()
    if a.by_hand:
        engine.step()
    for state in engine.basic_optimizer.state.values() if a.forgets else ():
        state.get("momentum_buffer", torch.empty(0)).zero_()
    print("norm", engine.get_global_grad_norm())
if a.stage < 3:  # which keeps no whole weight
    print("moved", (model[0].weight.float() - start).norm().item())
