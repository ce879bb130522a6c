"""Trainer saves at `--stop` and resumes. With `--augment` the data set draws from PyTorch's generator."""

import argparse
import hashlib
import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=0)
parser.add_argument("--lose", default="")
for name in ("resume", "augment", "dropout"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()
WORLD = int(os.environ.get("WORLD_SIZE", 1))
set_seed(0)
ROWS = torch.randint(64, (64, 12))


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        ids = ROWS[index] * (torch.rand(12) > 0.2) if args.augment else ROWS[index]
        return {"input_ids": ids, "labels": ids}


class Stop(TrainerCallback):
    def on_step_end(self, _, state, control, **__):
        if state.global_step == args.stop:
            control.should_save = control.should_training_stop = True


class Forgetful(Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        if args.lose != "schedule":
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            self.optimizer.load_state_dict(torch.load(f"{checkpoint}/optimizer.pt"))
        if args.lose == "moments":
            self.optimizer.state.clear()


rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1 * args.dropout)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, **rates))
options = TrainingArguments(
    output_dir="saved",
    use_cpu=True,
    per_device_train_batch_size=8 // WORLD,
    max_steps=6,
    learning_rate=1e-3,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    ignore_data_skip=args.lose == "batch",
    ddp_backend="gloo" if WORLD > 1 else None,
)
trainer = (Forgetful if args.lose else Trainer)(model, options, train_dataset=Data(), callbacks=[Stop])
trainer.train(resume_from_checkpoint=args.resume)
print(hashlib.sha256(repr([weight.tolist() for weight in model.parameters()]).encode()).hexdigest())
