"""The stored pairs: how each was recorded, and where it is kept. `python -m tests.golden.remake` writes the files."""

import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import reports

TRACES = Path(__file__).with_name("traces.tar.xz")
REPORTS = Path(__file__).with_name("reports.json")


@dataclass(frozen=True)
class Sample:
    """`program` is `engine` or one in tests/support/programs. The name begins with the kind or answer that it shows."""

    name: str
    program: str
    test: str
    both: str = ""
    check: str = ""  # flags of `check`


def fault(planted, program, layout, both="", check=""):
    return Sample(planted.replace(":", "-"), program, f"{layout} --fault {planted}", both, check)


TP, SP, DP, PP = "--tp 2", "--tp 2 --sp", "--dp 2", "--pp 2 --micro-batches 2"
CP, EP, ZERO = "--cp 2", "--dp 2 --ep 2", "--dp 2 --zero flat"
BF16, CLIP, DEEP = "--precision bf16", "--clip 0.25", "--depth 2"
SKETCH, TWO_STEPS = "--trace sketch", "--steps 2"

SAMPLES = [
    Sample("rounding-tp", "gpt", TP, CLIP, TWO_STEPS),
    Sample("rounding-bf16", "gpt", SP, BF16, TWO_STEPS),
    Sample("rounding-fsdp", "llama", "--dp 2 --fsdp"),
    Sample("rounding-experts", "moe", EP, BF16),
    Sample("rounding-inference", "mlp", DP, "--infer"),
    Sample("rounding-sketches", "mlp", TP, check=SKETCH),
    Sample("rounding-engine", "engine", "--tensor-model-parallel-size 2"),
    Sample("rounding-no-twin", "mlp", TP, BF16, "--twins 0"),
    Sample("unexplained-sketches", "mlp", f"{TP} --fault input_grad_not_reduced", check=SKETCH),
    Sample("inconclusive-unmatched", "gpt", f"{TP} --pad-vocab 16"),
    Sample("unexplained", "gpt", f"{TP} --fault attention_scale"),
    Sample("bias_added_n_times-inference", "mlp", f"{TP} --fault bias_added_n_times", "--infer"),
    fault("replica_init_differs", "gpt", DP),
    fault("shards_same_init", "gpt", TP, "--init sharded"),
    fault("fused_weight_split_wrong", "gpt", TP),
    fault("wrong_slice_loaded", "gpt", TP),
    fault("batch_wrong_rank", "gpt", DP),
    fault("bias_added_n_times", "gpt", TP),
    fault("output_not_reduced", "gpt", TP),
    fault("output_reduced_twice", "gpt", TP),
    fault("embedding_mask_edge", "gpt", TP),
    fault("local_head_index", "gpt", TP, "--alibi"),
    fault("position_offset_missing", "llama", CP),
    fault("cp_keys_dropped", "llama", CP, "--seq 10"),
    fault("exchange_wrong_axis", "gpt", SP),
    fault("fp8_scale_not_shared", "gpt", SP, "--fp8"),
    fault("dropout_seed_wrong_group:replicated", "gpt", TP, "--dropout 0.1"),
    fault("label_shift_after_split", "llama", CP),
    fault("vocab_loss_local", "gpt", TP),
    fault("mean_of_means", "gpt", "--micro-batches 3"),
    fault("loss_not_divided", "gpt", "--micro-batches 2"),
    fault("input_grad_not_reduced", "gpt", TP),
    fault("grad_reduced_twice", "gpt", TP),
    fault("backward_wrong_shard", "gpt", SP),
    fault("recompute_mismatch", "gpt", "--recompute non-reentrant", "--dropout 0.1"),
    fault("stage_grad_rescaled", "gpt", PP, DEEP),
    fault("replicated_grad_not_reduced", "gpt", SP),
    fault("tied_grad_not_synced", "gpt", PP, DEEP),
    fault("dp_grad_not_synced", "gpt", DP),
    fault("grad_wrong_divisor", "gpt", DP),
    fault("expert_grad_scale", "moe", EP),
    fault("aux_loss_scale", "moe", EP),
    fault("accumulation_lost", "gpt", "--micro-batches 2"),
    fault("buffer_race", "gpt", DP, check=TWO_STEPS),
    fault("grad_norm_partial", "gpt", TP, CLIP, TWO_STEPS),
    fault("grad_norm_counts_replicas", "gpt", TP, CLIP, TWO_STEPS),
    fault("clip_on_one_rank", "gpt", TP, CLIP, TWO_STEPS),
    fault("stale_params", "gpt", ZERO),
    fault("overflow_skip_not_shared", "gpt", TP, "--scale-loss --overflow-step 1"),
    fault("optimizer_sees_shard", "llama", "--dp 2 --fsdp", "--optimizer lamb"),
    Sample("rounding-tokens", "lm", "--read cache"),
    Sample("token_positions-decoding", "lm", "--read cache --fault positions"),
    Sample("rotary_layout", "lm", "--fault permuted"),
    Sample("attention_mask-decoding", "lm", "--read cache --fault mask"),
    Sample("stale_weight", "lm", "--read onnx --fault stale"),
    Sample("token_shift", "lm", "--fault shift"),
    Sample("renormalised", "lm", "--fault top_p"),
    Sample("vocab_padding", "gpt", f"{TP} --pad-vocab 4"),
    Sample("init_by_layout", "gpt", TP, "--init sharded"),
    Sample("dropout_streams", "gpt", TP, "--dropout 0.1"),
    Sample("data_order", "gpt", f"{DP} --rows own-part"),
    Sample("global_batch", "gpt", f"{DP} --batch 8"),
    Sample("batch_statistics", "moe", f"{DP} --own-load"),
    Sample("data_repeats", "mlp", "--rows stale", check=TWO_STEPS),
    Sample("noise_repeats", "mlp", DP, "--random-labels"),
    Sample("lr_schedule_by_world", "gpt", f"{DP} --schedule-per-process", "--warmup 8", TWO_STEPS),
    Sample("master_precision", "gpt", "--master-weights", f"{ZERO} {BF16}"),
    Sample("precision_flags", "mlp", "--precision autocast"),
    Sample("weight_decay_groups", "gpt", "--decay-all"),
    Sample("hidden_default", "gpt", "--norm-eps 1e-3"),
    Sample("hidden_default-clip", "mlp", "--clip 0.1", "--clip 0.2"),
    Sample("loss_scale_skip", "mlp", "--overflow-step 1", "--scale-loss"),
    Sample("wide_limits", "engine", "--tensor-model-parallel-size 2", "--bf16 --init-method-std 1"),
    Sample(
        "zero_gradient",
        "engine",
        "--tensor-model-parallel-size 2",
        "--init-method-std 0 --init-bias-std 0",
        "--no-thorough",
    ),
]


def unpack(folder):
    with tarfile.open(TRACES) as archive:
        archive.extractall(folder, filter="data")


def judge(shardcheck, folder):
    """The report on one unpacked sample. Its paths are relative, and so the same everywhere."""
    twins = [twin.name for twin in sorted(folder.glob("twin*"))]
    report = reports.compare(shardcheck, "ref", "test", twins, cwd=folder)
    if report.get("resolution") and report["resolution"]["median"] < 1e-3:
        # The noise of fp32 is its last bit, which each CPU's kernels measure a little differently.
        report["resolution"] = "under 0.1%"
        report["facts"] = [fact for fact in report["facts"] if fact["label"] != "resolution"]
    return report
