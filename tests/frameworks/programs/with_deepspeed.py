"""DeepSpeed's ZeRO, with two micro-batches. The fault divides the loss by their number, as the engine does again."""

import os

import job
import torch.distributed as dist

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

args = job.parse(stage=1, clip=job.CLIP)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo alone, so that nothing is compiled
dist.init_process_group("gloo")
model = job.Model()
config = {
    "train_batch_size": job.ROWS,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": args.clip,
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
    "zero_allow_untested_optimizer": True,
    "bf16": {"enabled": args.precision == "bf16"},
}
if args.stage == 3:
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 100, "stage3_prefetch_bucket_size": 5000}
optimizer = job.optimizer(args, job.groups(model.parameters()))
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for batch in job.batches():
    for tokens, labels in zip(*(tensor.chunk(2) for tensor in batch), strict=True):
        loss = job.loss(engine(tokens), labels)
        engine.backward(loss / 2 if args.fault else loss)
        engine.step()
job.finish(engine)
