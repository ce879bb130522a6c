"""The Hugging Face Trainer on a small Llama. The fault averages each rank's own mean over unequal numbers of labels."""

import tempfile

import job
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

args = job.parse()
torch.manual_seed(0)
sizes = {"hidden_size": job.WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=job.VOCABULARY, use_cache=False, **sizes))
model.to(torch.promote_types(args.dtype, torch.float32))
examples = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(len(row)) < 5 * index % 14, -100)}
    for index, row in enumerate(job.text().flatten(0, 1))
]
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        use_cpu=True,
        bf16=args.precision == "bf16",
        per_device_train_batch_size=job.ROWS // 2 // job.WORLD,
        gradient_accumulation_steps=2,
        average_tokens_across_devices=not args.fault,
        max_steps=job.STEPS,
        optim="sgd" if args.sgd else "adamw_torch",
        learning_rate=1.0 if args.sgd else 1e-2,
        weight_decay=0.1,
        max_grad_norm=job.CLIP,
        ddp_backend="gloo" if job.WORLD > 1 else None,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model, settings, train_dataset=examples).train()
job.finish(model)
