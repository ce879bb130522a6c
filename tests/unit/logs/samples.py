"""One run in every text format. A sample is (format, text, first step, whether it has the gradient norm)."""

# ruff: noqa: E501

import json

from tests.unit.logs.support import megatron_line

LOSSES, NORMS = [9.12, 8.75, 8.31], [1.25, 2.51, 0.77]


def lines(template, first=1, head="", tail=""):
    rows = zip(range(first, first + 3), LOSSES, NORMS, strict=True)
    return head + "".join(template.format(s=step, l=loss, n=norm) + "\n" for step, loss, norm in rows) + tail


def printed(template, first=1, **more):
    return "text", lines(template, first, **more), first, "{n" in template


RECORDS = [{"step": k + 1, "loss": LOSSES[k], "grad_norm": NORMS[k], "epoch": k / 10} for k in range(3)]
BAR = "\r  2%|#   | {s}/500 [00:30<24:30,  3.00s/it]"

SAMPLES = {
    "megatron": ("megatron", "".join(map(megatron_line, [1, 2, 3], LOSSES, NORMS)), 1, True),
    "megatron-2019": (
        "megatron",
        lines(
            " iteration {s:8d}/ 1000 | elapsed time per iteration (ms): 1.0 | learning rate 1.0E-04 | lm loss {l:.6E} | loss scale 4.0 |"
        ),
        1,
        False,
    ),
    "megatron-experts": (
        "megatron",
        lines(
            " iteration {s}/ 9 | consumed samples: 8 | load_balancing_loss: 1.1E+00 | lm loss: {l:.6E} | z_loss: 3.0E+00 | grad norm: {n:.3f} |"
        ),
        1,
        True,
    ),
    "neox": (
        "neox",
        lines(
            "steps: {s} loss: 1.0000 iter time (s): 1.2\n samples/sec: 50.0 | iteration {s}/ 1000 | lm_loss: {l:.6E} | loss scale: 65536.0 |"
        ),
        1,
        False,
    ),
    "deepspeed": ("deepspeed", lines("steps: {s} loss: {l:.4f} iter time (s): 1.234 samples/sec: 25.931"), 1, False),
    "torchtitan": (
        "torchtitan",
        lines(
            "[titan] 2026-03-01 10:00:00,000 - root - INFO - step: {s:2d}  loss: {l:8.5f}  grad_norm: {n:7.4f}  memory:  5.00GiB(6.00%)  tps: 12,345\n"
            "[titan] INFO - step: {s:2d}  loss: -1.00000  grad_norm:  0.5000  memory:  5.00GiB(6.00%)\n"
            "[titan] INFO - validate step: {s:2d}  loss:  3.00000  memory:  5.00GiB(6.00%)"
        ),
        1,
        True,
    ),
    "hf-stdout": (
        "hf-stdout",
        lines(
            BAR
            + "\r   \r{{'loss': '{l}', 'grad_norm': '{n}', 'learning_rate': '5e-05', 'epoch': '0.1'}}\n"
            + BAR
            + "\n"
            "100%|####| 7/7 [00:01<00:00]\n{{'eval_loss': 3.0, 'epoch': 0.1}}",
            first=11,
            tail="{'train_runtime': 9.0, 'train_loss': 5.0, 'epoch': 1.0}\n",
        ),
        11,
        True,
    ),
    "hf-state": (
        "hf-state",
        json.dumps({"log_history": [*RECORDS, {"step": 3, "train_loss": 5.0}]}, indent=2),
        1,
        True,
    ),
    "nanogpt": (
        "nanogpt",
        lines("step {s}: train loss 1.0000, val loss 2.0000\niter {s}: loss {l:.4f}, time 250.00ms, mfu 30.00%", 0),
        0,
        False,
    ),
    "build-nanogpt": (
        "nanogpt",
        lines("step {s:5d} | loss: {l:.6f} | lr 1.0000e-04 | norm: {n:.4f} | dt: 2.00ms", 0),
        0,
        True,
    ),
    "build-nanogpt-file": ("nanogpt", lines("{s} val 3.0000\n{s} train {l:.6f}", 0), 0, False),
    "llmc": (
        "llmc",
        lines("step {s:4d}/500 | loss {l:.6f} (+nanz)| norm {n:.4f} (-0.20z)| lr 1.00e-04 | 250.00 ms"),
        1,
        True,
    ),
    "llmc-cpu": ("llmc", lines("step {s}: train loss {l:.6f} (took 1.5 ms)", 0, "val loss 5.25\n"), 0, False),
    "llmc-file": ("llmc", lines("s:{s} tel:3.0000\ns:{s} trl:{l:.4f} lr:0.000100 norm:{n:.2f}", 0), 0, True),
    "nemo": (
        "nemo",
        lines(
            "Training epoch 1, iteration 0/499 | lr: 0.0001 | global_step: {s} | reduced_train_loss: {l} | consumed_samples: 8",
            0,
        ),
        0,
        False,
    ),
    "nemo-bar": (
        "nemo",
        lines("Epoch 0: : 2%| | 10/500 [00:30<24:30, reduced_train_loss={l:.3f}, global_step={s:.3f}]", 0),
        0,
        False,
    ),
    "nemo-dllogger": (
        "nemo",
        lines("DLL 2025-03-01 10:00:00.000000 - {s} reduced_train_loss : {l}  lr : 0.0001  grad_norm : {n} ", 0),
        0,
        True,
    ),
    "nanotron": (
        "nanotron",
        lines(
            "03/01 10:00:00 [INFO|DP=0|PP=0|TP=0]: iteration: {s} / 500 | consumed_tokens: 1.44M | grad_norm: {n} | lm_loss: {l} | lr: 0.0001"
        ),
        1,
        True,
    ),
    "olmo": (
        "olmo",
        lines(
            "INFO [step={s}/500,epoch=0]\n    optim/total_grad_norm={n}\n    train/CrossEntropyLoss={l}\n    train/ZLoss=0.01\n    train/Perplexity=1,234"
        ),
        1,
        True,
    ),
    "olmo-core": (
        "olmo",
        lines(
            "INFO [step={s}/500,epoch=1,eta=1h]\n    optim/LR (group 0)=0.0001\n    optim/total grad norm={n}\n    train/CE loss={l}\n    train/Z loss=0.01\n    eval/lm/CE loss=3.0"
        ),
        1,
        True,
    ),
    "mllog": (
        "mllog",
        lines(':::MLLOG {{"key": "tracked_stats", "value": {{"train_loss": {l}}}, "metadata": {{"step": {s}}}}}'),
        1,
        False,
    ),
    "golden": ("golden", json.dumps({"lm loss": {"values": {"1": 9.12, "2": 8.75, "3": 8.31, "4": "nan"}}}), 1, False),
    "golden-old": (
        "golden",
        json.dumps({"lm loss": {"start_step": 0, "step_interval": 1, "values": LOSSES}}),
        0,
        False,
    ),
    "csv": ("csv", lines("{s},3.5,{l},1024,{n}", head="step,val_loss,loss,loss_scale,grad_norm\n"), 1, True),
    "csv-loss-last": ("csv", lines("{s},{l}", head="iteration,train_loss\n"), 1, False),
    "csv-splits": ("csv", lines("{s},train,{l}\n{s},val,3.5", head="step,split,loss\n"), 1, False),
    "tsv": ("csv", lines("{s}\t{l}\t{n}", head="global_step\ttrain/loss\tgrad norm\n"), 1, True),
    "aligned": ("csv", lines("{s:5d}   {l:8.4f}  {n:6.2f}", head=" step       loss   gnorm\n"), 1, True),
    "markdown": ("csv", lines("| {s} | {l} |", head="| Step | Training Loss |\n|---|---|\n"), 1, False),
    "lightning": (
        "lightning-csv",
        lines("0,,{s},,{l}\n0,{n},{s},3.0,", head="epoch,grad_norm,step,train_loss_epoch,train_loss_step\n"),
        1,
        True,
    ),
    "wandb": (
        "wandb-csv",
        lines(
            '"9{s}","{s}","{l}","1","99"',
            head='"Step","test - train/global_step","test - train/loss","test - train/loss__MIN","test - train/loss__MAX"\n',
        ),
        1,
        False,
    ),
    "tensorboard-export": ("csv", lines("1700000000.5,{s},{l}", head="Wall time,Step,Value\n"), 1, False),
    "jsonl": ("jsonl", "".join(json.dumps(record) + "\n" for record in RECORDS), 1, True),
    "jsonl-nested": (
        "jsonl",
        lines('{{"step": {s}, "train": {{"loss": {l}, "grad_norm": {n}}}, "eval": {{"loss": 3.0}}}}'),
        1,
        True,
    ),
    "jsonl-splits": (
        "jsonl",
        lines('{{"step": {s}, "mode": "train", "loss": {l}}}\n{{"step": {s}, "mode": "val", "loss": 3.0}}'),
        1,
        False,
    ),
    "json-rows": ("json", json.dumps(RECORDS, indent=1), 1, True),
    "json-columns": ("json", json.dumps({"loss": LOSSES, "step": [1, 2, 3], "val_loss": [3.0]}), 1, False),
    "print-bare": printed("step {s} loss {l:.4f}"),
    "print-equals": printed("step={s} loss={l:.4f} grad_norm={n:.3f} lr=3.0e-04", 0, tail="final loss: 1.2345\n"),
    "print-commas": printed("Epoch [1/3], Step [{s}/600], Loss: {l:.4f}, Acc: 12.5%"),
    "print-logger": printed(
        "2025-03-01 10:00:00,123 INFO [train.py:88] /home/test/x iter {s:06d} | train loss {l:.4e} | gnorm {n} | 12 ms"
    ),
    "print-tensor": printed("it {s}: loss tensor({l}, device='cuda:0', grad_fn=<NllLossBackward0>)"),
    "print-dict": ("jsonl", lines("step {s} {{'loss': {l}, 'val_loss': 3.0}}"), 1, False),
    "print-count": printed("[{s}/500] loss: {l:.3f} (avg 9.000) time: 0.5s"),
    "print-evaluations": printed("[train] step {s} loss {l}\n[eval] step {s} loss 3.5\nstep {s} val loss 3.25"),
    "print-after": printed("loss = {l:.4f} at step {s}"),
    "print-no-step": printed("loss: {l:.4f}"),
    "print-norm-apart": printed("step {s} loss {l}\nstep {s} gradient norm {n}"),
    "print-speedrun": printed("step:{s}/5100 train_loss:{l:.4f} train_time:123ms step_avg:nanms"),
    "print-tight": printed("step={s},loss={l},grad_norm={n}"),
    "print-other-losses": printed("Step {s}: aux_loss=0.01 loss_scale=1024 loss={l} avg_loss=9.0 tokens/step=4,096"),
    "print-remark": printed("took 0.5 s step {s} loss (val): 3.5 loss (train): {l} 12 ms/step"),
    "print-bar-title": printed("\rloss {l}:  10%|#   | {s}/30 [00:01<00:09, 3.00it/s]"),
    "print-almost-json": ("jsonl", lines("{{'step': {s}, 'loss': tensor({l}), }}"), 1, False),
    "print-cross-entropy": printed("batch {s} cross-entropy {l}"),
    "print-bar": printed("\r 10%|#   | {s}/30 [00:01<00:09, 3.00it/s, loss={l}]"),
}
