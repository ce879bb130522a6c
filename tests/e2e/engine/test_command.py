"""`shardcheck train` as its user meets it: flags, data, the log, and what it refuses."""

import math
import re
import struct

import numpy as np
import pytest

from tests.e2e.engine.runs import NO_DROPOUT, record, shardcheck, train, words

SMALL = "--num-layers 1 --hidden-size 32 --vocab-size 200"
SIX_EXPERIMENTS = """
    --num-layers 1 --hidden-size 64 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32
    --micro-batch-size 1 --global-batch-size 1 --train-samples 10 --lr-decay-samples 10 --lr-warmup-samples 0
    --seed 1234 --init-method-std 0.02 --use-cpu-initialization --attention-softmax-in-fp32
    --optimizer adam --adam-beta1 0.9 --adam-beta2 0.95 --adam-eps 1e-8 --weight-decay 0 --clip-grad 100
    --lr 1e-10 --min-lr 1e-10 --lr-decay-style constant --attention-dropout 0 --hidden-dropout 0
    --log-interval 1 --eval-interval 5 --eval-iters 1 --split 949,50,1
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 1 --distributed-backend nccl
    --tokenizer-type GPT2BPETokenizer --save DIR --save-interval 100 --tensorboard-dir DIR --no-load-optim --no-load-rng
"""


def log_of(flags):
    done = shardcheck("train", *words(flags))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def column(log, name):
    return [float(value) for value in re.findall(rf"\| {name}: *(\S+) \|", log)]


def refusal(*arguments):
    done = shardcheck("train", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


def test_megatrons_flags_run_as_they_stand():
    log = log_of(SIX_EXPERIMENTS)
    assert " > padded vocab (size: 50257) with 175 dummy tokens (new size: 50432)" in log
    assert "parallel rank (1, 0): 1641184" in log  # Megatron-LM's own count for these flags
    assert re.search(r"^  use_cpu_initialization \.+ True$", log, re.MULTILINE)
    assert len(column(log, "lm loss")) == len(column(log, "grad norm")) == 10
    assert re.findall(r"validation loss at iteration (.*?) \|", log) == [
        "5",
        "10",
        "10 on validation set",
        "10 on test set",
    ]
    unused = re.search("no effect on this engine: (.*)", log)[1].split()
    assert {"--attention-softmax-in-fp32", "--save", "--distributed-backend", "--tokenizer-type"} <= set(unused)


def test_a_line_shows_the_mean_loss_since_the_last():
    losses = train(SMALL)["losses"]
    assert column(log_of(f"{SMALL} --log-interval=5"), "lm loss") == pytest.approx(
        [np.mean(losses[:5]), np.mean(losses[5:])]
    )


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--lr-decay-style constant --lr-warmup-samples 4", [0.5, 1, 1, 1, 1]),
        ("--lr-warmup-iters 1 --min-lr 0.2", [1, 0.8, 0.6, 0.4, 0.2]),
        ("--lr-decay-style cosine --lr-decay-iters 3", [0.75, 0.25, 0, 0, 0]),
    ],
)
def test_learning_rate_schedules(flags, rates):
    assert column(log_of(f"{SMALL} --train-iters 5 mb 2 --lr 1 {flags}"), "learning rate") == pytest.approx(rates)


def test_fp16_skips_steps_until_the_scale_fits():
    log = log_of(f"{SMALL} --fp16 --initial-loss-scale 4194304 --train-iters 12 tp 2")
    skipped, scales = column(log, "number of skipped iterations"), column(log, "loss scale")
    assert skipped[:3] == [1, 1, 1] and skipped[-1] == 0
    assert scales[:3] == [2**22, 2**21, 2**20]
    assert len(column(log, "lm loss")) == len(column(log, "grad norm")) == skipped.count(0)


def test_the_synthetic_tokens_can_be_learned_beyond_their_frequencies(tmp_path):
    sample = record(f"{SMALL} --num-layers 0 --hidden-size 8 --train-iters 1 mb 128", tmp_path / "run")
    _, counts = np.unique(sample.batches[1, "label"], return_counts=True)
    entropy = -np.sum(counts / counts.sum() * np.log(counts / counts.sum()))
    for precision in ("", "--bf16", "--fp16"):
        result = train(
            f"{SMALL} {NO_DROPOUT} --num-attention-heads 2 --train-iters 150 --lr 5e-3 mb 8 --eval-iters 8 {precision}"
        )
        assert result["losses"][0] == pytest.approx(math.log(256), abs=0.1)
        assert result["validation"][0] < entropy - 0.25


def rows_of(run):
    return [row for step in (1, 2, 3) for row in run.batches[step, "input"].tolist()]


def test_a_text_file_is_read_as_bytes_once_a_pass(tmp_path):
    text = bytes(range(15, 256))
    (tmp_path / "text").write_bytes(text)
    run = record(f"--data-path {tmp_path}/text --split 1 --seq-length 16 mb 5 --train-iters 3", tmp_path / "run")
    in_order = [list(text[start : start + 16]) for start in range(0, 240, 16)]
    assert sorted(rows_of(run)) == in_order != rows_of(run)
    assert (run.batches[1, "label"] == run.batches[1, "input"] + 1).all()


def write_indexed(prefix, documents, dtype=np.uint16):
    lengths = np.array([len(document) for document in documents], np.int32)
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {np.uint16: 8, np.int32: 4}[dtype], len(lengths), len(lengths) + 1)
    starts = np.arange(len(lengths) + 1, dtype=np.int64)
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + starts.tobytes())
    prefix.with_suffix(".bin").write_bytes(np.concatenate(documents).astype(dtype).tobytes())


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatrons_indexed_data(dtype, tmp_path):
    write_indexed(tmp_path / "corpus", [np.arange(40000, 40010), np.arange(40010, 40025)], dtype)
    flags = "--split 1 --seq-length 8 --hidden-size 8 --num-layers 0 --train-iters 3"
    run = record(f"--data-path {tmp_path}/corpus {flags}", tmp_path / "run")
    assert sorted(rows_of(run)) == np.arange(40000, 40024).reshape(3, 8).tolist()


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".idx", lambda data: b"not an index at all, but long enough to be one", "not a Megatron-LM index"),
        (".idx", lambda data: b"", "not a Megatron-LM index"),
        (".idx", lambda data: data[:-3], "cut short"),
        (".idx", lambda data: data[:18] + b"\xff" * 7 + b"\x7f" + data[26:], "cut short"),
        (".idx", lambda data: data[:17] + b"\x07" + data[18:], "not integers"),
        (".bin", lambda data: data[:-2], "its index describes 2000"),
        (".bin", lambda data: b"\xff" * len(data), "is 65535, outside the vocabulary of 50257"),
    ],
)
def test_damaged_data_is_named_before_any_work(suffix, damage, message, tmp_path):
    write_indexed(tmp_path / "corpus", [np.arange(1000)])
    path = tmp_path / f"corpus{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    error = refusal("--data-path", tmp_path / "corpus")
    assert message in error and "--data-path" in error and str(tmp_path / "corpus") in error


def test_missing_and_short_data(tmp_path):
    assert "`--data-path` names no file" in refusal("--data-path", tmp_path / "absent")
    for text in ("", "too short"):
        (tmp_path / "text").write_text(text)
        assert "too few for `--seq-length 32`" in refusal("--data-path", tmp_path / "text")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layernorm-epsilon 1.0", "did you mean `--norm-epsilon`?"),
        ("--hiden-size 8", "did you mean `--hidden-size`?"),
        ("--fault mean_of_mean", "did you mean `mean_of_means`?"),
        ("--fault local_head_index tp 2", "--position-embedding-type alibi"),
        ("--fault grad_reduced_twice tp 2 --fault-layer 2", "`--fault-layer 2`"),
        ("--num-attention-heads 2 tp 4", "`--num-attention-heads 2` cannot be divided"),
        ("--hidden-size 60", "`--hidden-size 60` cannot be divided"),
        ("--ffn-hidden-size 33 tp 2", "`--ffn-hidden-size 33` cannot be divided"),
        ("--seq-length 30 tp 4 sp", "`--seq-length 30` cannot be divided"),
        ("--global-batch-size 3 dp 2", "`--global-batch-size 3` cannot be divided"),
        ("--seq-length 64 --max-position-embeddings 32", "`--max-position-embeddings 32`"),
        ("--exact --hidden-size 48 --num-attention-heads 6 tp 3", "power of two"),
        ("--hidden-size 1048576 --num-layers 4096 --seq-length 1048576 mb 1048576", "of memory"),
        ("--pipeline-model-parallel-size 2", "`--pipeline-model-parallel-size` cannot be `2`"),
        ("--bf16 --fp16", "exclude each other"),
        ("--train-iters 2 --train-samples 2", "exclude each other"),
        ("--hidden-dropout 1", "`--hidden-dropout` cannot be `1`"),
        ("--lr nan", "`--lr` cannot be `nan`"),
        ("--num-layers 1.5", "whole number"),
        ("--num-layers --bf16", "`--num-layers` takes a value"),
        ("--bf16=yes", "`--bf16` takes no value"),
        ("--optimizer lamb", "adam|sgd"),
        ("--split 9,x", "`--split 9,x`"),
        ("--bf16 stray", "`stray`"),
    ],
)
def test_a_wrong_call_names_its_flag(flags, message):
    assert message in refusal(*words(flags))
