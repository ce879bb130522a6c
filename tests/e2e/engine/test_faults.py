"""`check` on two `shardcheck train` commands: every fault at its place, and no alarm for a healthy layout."""

import json
import re
import shlex

import pytest

from tests.e2e.engine.runs import NO_DROPOUT, SHARDCHECK, shardcheck, words

JOB = (
    "--hidden-size 32 --num-attention-heads 4 --seq-length 16 --vocab-size 500 --global-batch-size 4 mb 2 "
    f"{NO_DROPOUT} --use-cpu-initialization --init-bias-std 0.02 --eod-mask-loss --clip-grad 0.5 "
    "--lr-decay-style constant"
)
PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --initial-loss-scale 1024"}
ATTENTION, MLP = "decoder.layers.1.self_attention", "decoder.layers.1.mlp"
ANY = ""

# The fault, flags for both runs, the test's layout, the phases in which it may be found, and the start of its place.
FAULTS = [
    ("replica_init_differs", "", "tp 2", "init", "embedding.position_embeddings"),
    ("replica_init_differs", "", "dp 2", "init", "embedding.word_embeddings"),
    ("shards_same_init", "", "tp 2", "init", f"{ATTENTION}.linear_qkv"),
    ("fused_weight_split_wrong", "", "tp 2", "init forward", ATTENTION),
    ("wrong_slice_loaded", "", "tp 2", "init", f"{ATTENTION}.linear_qkv"),
    ("batch_wrong_rank", "", "tp 2", "input", ANY),
    ("batch_wrong_rank", "", "dp 2", "input", ANY),
    ("bias_added_n_times", "", "tp 2", "forward", f"{ATTENTION}.linear_proj"),
    ("local_head_index", "--position-embedding-type alibi", "tp 2", "forward", f"{ATTENTION}.core_attention"),
    ("exchange_wrong_axis", "", "tp 2 sp", "forward", f"{ATTENTION}.linear_qkv"),
    ("dropout_seed_wrong_group", "--hidden-dropout 0.1", "tp 2", "forward", "decoder.layers.1.self_attention_dropout"),
    (
        "dropout_seed_wrong_group",
        "--hidden-dropout 0.1",
        "tp 2 sp",
        "forward",
        "decoder.layers.1.self_attention_dropout",
    ),
    ("vocab_loss_local", "", "tp 2", "loss", "loss"),
    ("vocab_loss_local", "--label-smoothing 0.1", "tp 2", "loss", "loss"),
    ("mean_of_means", "", "mb 1", "loss", "loss"),
    ("mean_of_means", "", "dp 2 mb 1", "loss", "loss"),
    ("loss_not_divided", "", "mb 1", "loss grad", ANY),
    ("input_grad_not_reduced", "", "tp 2", "backward", f"{MLP}.linear_fc1"),
    ("input_grad_not_reduced", "", "tp 4 sp", "backward", f"{MLP}.linear_fc1"),
    ("grad_reduced_twice", "", "tp 2", "backward", f"{MLP}.linear_fc2"),
    ("backward_wrong_shard", "", "tp 2 sp", "backward", f"{MLP}.linear_fc2"),
    ("recompute_mismatch", "--hidden-dropout 0.1", "tp 2", "backward", "decoder.layers.1.mlp_dropout"),
    ("replicated_grad_not_reduced", "", "tp 2 sp", "grad", "decoder.layers.1.(input|pre_mlp)_layernorm"),
    ("dp_grad_not_synced", "", "dp 2", "grad", ANY),
    ("grad_wrong_divisor", "", "dp 2", "grad", ANY),
    ("accumulation_lost", "", "mb 1", "grad", ANY),
    ("buffer_race", "", "dp 2", "grad", f"{MLP}.linear_fc"),
    ("grad_norm_partial", "", "tp 2", "norm", ANY),
    ("grad_norm_counts_replicas", "", "tp 2", "norm", ANY),
    ("clip_on_one_rank", "", "tp 2", "grad norm update", "(embedding.position|.*layernorm|.*bias)"),
    ("stale_params", "", "dp 2 zero", "update", f"{MLP}.linear_fc"),
    ("stale_params", "--lr 1e-10", "dp 2 zero", "update", f"{MLP}.linear_fc"),
    ("overflow_skip_not_shared", PRECISIONS["fp16"], "tp 2", "update", ANY),
]


def check(folder, reference, test):
    def command(flags):
        return shlex.join([str(SHARDCHECK), "train", *words(flags)])

    done = shardcheck("check", "--json", "-o", folder, "--ref", command(reference), "--test", command(test))
    assert done.returncode != 2, done.stdout
    return json.loads(done.stdout)


def test_every_fault_is_tried():
    listed = shardcheck("train", "--help").stdout.split("Faults:\n")[1].split("\n\n")[0]
    assert {line.split()[0] for line in listed.splitlines()} == {row[0] for row in FAULTS}


def fault_cases():
    for kind, both, layout, phases, place in FAULTS:
        fixed = "--fp16" in both or "--lr" in both  # a tiny step moves no bf16 weight
        for precision in [""] if fixed else ["", "--bf16"]:
            name = "-".join(f"{kind} {layout} {both} {precision}".replace("--", "").split())
            yield pytest.param(kind, f"{both} {precision}", layout, phases, place, id=name)


@pytest.mark.parametrize(("kind", "both", "layout", "phases", "place"), list(fault_cases()))
def test_a_fault_is_found_at_its_place(kind, both, layout, phases, place, tmp_path):
    verdict = check(tmp_path, f"{JOB} {both}", f"{JOB} {both} {layout} --fault {kind} --fault-layer 1")
    assert verdict["verdict"] == "bug", verdict["summary"]
    first = verdict["findings"][0]
    assert first["phase"] in phases.split() and re.match(place, first["tensor"] or ""), first


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "layout",
    [
        "tp 2",
        "tp 4 --collective tree",
        "tp 2 sp",
        "mb 1",
        "mb 4",
        "dp 2",
        "dp 4 mb 1 zero",
        "tp 2 sp dp 2 mb 1 --exact",
    ],
)
def test_a_healthy_layout_is_rounding(layout, precision, tmp_path):
    job = f"{JOB} {PRECISIONS[precision]}"
    verdict = check(tmp_path, job, f"{job} {layout}")
    assert verdict["verdict"] == "rounding", verdict["summary"]


SETUPS = {
    "vocab_padding": f"{JOB} --vocab-size 300",
    "init_by_layout": JOB.replace("--use-cpu-initialization", ""),
    "dropout_streams": f"{JOB} --attention-dropout 0.1",
}


@pytest.mark.parametrize("kind", SETUPS)
def test_a_set_up_difference_is_named_and_hides_no_bug(kind, tmp_path):
    job = SETUPS[kind]
    verdict = check(tmp_path / "healthy", job, f"{job} tp 2")
    assert (verdict["verdict"], verdict["findings"][0]["kind"]) == ("setup", kind), verdict["summary"]
    assert verdict["after_alignment"]["verdict"] == "rounding", verdict["after_alignment"]["summary"]
    assert check(tmp_path / "faulty", job, f"{job} tp 2 --fault grad_reduced_twice")["verdict"] == "bug"


@pytest.mark.parametrize(("reference", "test"), [("", "tp 4"), ("tp 2", "")])
def test_a_shard_of_nothing_but_padding_and_a_reference_that_is_padded_further(reference, test, tmp_path):
    job = f"{SETUPS['init_by_layout']} --vocab-size 300"
    verdict = check(tmp_path, f"{job} {reference}", f"{job} {test}")
    assert (verdict["verdict"], verdict["findings"][0]["kind"]) == ("setup", "vocab_padding"), verdict["summary"]
    assert verdict["after_alignment"]["verdict"] == "rounding", verdict["after_alignment"]["summary"]


def test_a_fault_is_placed_among_hundreds_of_equal_norms(tmp_path):
    """Some of their wrong gradients resemble another norm's by chance."""
    job = (
        "--num-layers 200 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --vocab-size 256 "
        f"--use-cpu-initialization {NO_DROPOUT}"
    )
    cause = check(tmp_path, job, f"{job} tp 2 --fault input_grad_not_reduced")["findings"][0]
    assert (cause["phase"], cause["tensor"]) == ("backward", "decoder.layers.199.mlp.linear_fc1")
