"""`--megatron` on a made-up checkout, as the real one needs a GPU. Its program hands the flags to the engine."""

import os
import sys

import pytest

from tests.support.harness.run import SHARDCHECK

from .commands import analysis, experiments, gap

PRETRAIN_GPT = f"""
import os, sys, time
if "--huge" in sys.argv:
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 TiB")
if "--hang" in sys.argv:
    time.sleep(60)
names = "RANK", "LOCAL_RANK", "NCCL_HOSTID"
os.write(1, (" ".join(os.environ.get(name, "-") for name in names) + "\\n").encode())
if os.environ["RANK"] == "0":
    os.execv({str(SHARDCHECK)!r}, ["shardcheck", "train", *sys.argv[1:]])
"""
ONE_GPU = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "0"}


def checkout(tmp_path, minor=14, files=()):
    folder = tmp_path / "Megatron LM's"
    version = f"# Copyright\nMAJOR = 0\nMINOR = {minor}\n"
    for name, text in [("pretrain_gpt.py", PRETRAIN_GPT), ("megatron/core/package_info.py", version), *files]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def script(tmp_path, name):
    return " ".join((tmp_path / "out" / name).read_text().replace("\\\n", "").split())


def test_ranks_share_a_gpu_and_a_failure_loses_nothing(tmp_path):
    (tmp_path / "more").write_text("huge: --huge")
    chosen = ["--only", "huge", "--only", "vocab_parallel_only", "--only", "fixed_weights"]
    words = ["--megatron", checkout(tmp_path), "-o", tmp_path / "out", "--add", tmp_path / "more", "--jobs", 2]
    experiments(*words, *chosen, env=ONE_GPU)
    huge, layerless, zero = analysis(tmp_path / "out").values()
    assert (huge["status"], layerless["status"], zero["status"]) == ("crashed", "unsupported", "ok")
    assert "out of memory" in huge["problems"][0]
    assert "smaller" in huge["problems"][0]
    assert (zero["single_final"], zero["tp_final"], zero["verdict"]) == (10.82584, 10.82838, "setup")
    assert zero["causes"]["vocab_padding"] == gap(zero)
    assert {"0 0 rank0", "1 0 rank1"} < set((tmp_path / "out/logs/fixed_weights_tp.log").read_text().splitlines())
    assert "0 0 -" in (tmp_path / "out/logs/fixed_weights_single.log").read_text().splitlines()


def test_a_hang_is_stopped(tmp_path):
    words = ["--megatron", checkout(tmp_path), "-o", tmp_path / "out", "--only", "fixed_weights", "--timeout", 0.3]
    assert "--timeout" in experiments(*words, "--", "--hang", code=2, env=ONE_GPU).stderr


def test_a_run_that_cannot_start_says_why(tmp_path):
    words = ["--megatron", checkout(tmp_path), "-o", tmp_path / "out", "--only", "fixed_weights"]
    assert "absent-python" in experiments(*words, code=2, env=ONE_GPU | {"PYTHON": tmp_path / "absent-python"}).stderr


def test_the_old_version_gets_its_flags_and_the_users_data(tmp_path):
    for name in ("text.bin", "text.idx", "vocab", "merges"):
        (tmp_path / name).touch()
    data = ["--data-path", "text", "--vocab-file", "vocab", "--merge-file", "merges"]
    done = experiments("--megatron", checkout(tmp_path), "-o", "out", "--dry-run", *data, cwd=tmp_path)
    assert "`vocab_parallel_only` is left out" in done.stderr
    text = script(tmp_path, "scripts/test_no_layernorm_tp.sh")
    for flag in ("--norm-epsilon 1.0", "--use-cpu-initialization", "GPT2BPETokenizer", f"{tmp_path}/text"):
        assert flag in text
    assert "--mock-data" not in text
    assert "--attention-softmax-in-fp32" not in script(tmp_path, "scripts/test_linear_attention_tp.sh")


def test_the_new_version_shares_weights_through_a_checkpoint(tmp_path):
    files = [
        ("megatron/training/models/dist_utils.py", "if ready and not use_cpu_initialization: pass"),
        ("megatron/core/tokenizers/text/libraries/null_tokenizer.py", "self._vocab_size = int(vocab_size)"),
    ]
    experiments("--megatron", checkout(tmp_path, 19, files), "-o", tmp_path / "out", "--dry-run")
    padded = script(tmp_path, "attribution/no_layernorm_single_padded.sh")
    assert "--use-cpu-initialization" not in padded
    assert "--vocab-size 50257" in padded
    assert "--save attribution/no_layernorm_state/weights" in padded
    for side in ("single", "tp"):
        text = script(tmp_path, f"attribution/no_layernorm_{side}_same_weights.sh")
        assert "--load attribution/no_layernorm_state/weights" in text
        assert "--save " not in text


@pytest.mark.parametrize(
    ("minor", "words", "complaint"),
    [
        (99, [], "version 0.99"),
        (14, ["--megatron", "/"], "no Megatron-LM checkout"),
        (14, ["--data-path", "absent"], "absent.bin"),
        (14, ["--vocab-file", "alone"], "--merge-file"),
        (14, ["--tp", "3"], "--hidden-size"),
    ],
)
def test_bad_input_is_named_before_any_work(tmp_path, minor, words, complaint):
    done = experiments("--megatron", checkout(tmp_path, minor), "-o", tmp_path / "out", *words, code=2)
    assert complaint in done.stderr
    assert not (tmp_path / "out").exists()
