"""Every labelled pair. The labels are model-written, and tests/e2e/test_labels.py proves them in fp64.

A row names its programs, the flags of the test alone, and as `both` or `ref` the flags that the reference has too or
alone. A place is `PHASE NAME...`; names may hold `*`, and `{last}`, `{half}` or `{before_half}` for a layer's number.
"""

from .case import Case, Run

GPT, MOE, MLP, LLAMA = ("gpt", "gpt"), ("moe", "moe"), ("mlp", "mlp"), ("llama", "llama")
SLICED, PIPELINE = ("llama", "llama_sliced"), ("llama", "llama_pipeline")
FP32, BF16 = ("fp32",), ("bf16",)
LAYOUT_FLAGS = {f"--{name}": name for name in ("tp", "sp", "cp", "dp", "fsdp", "zero", "pp", "ep", "infer")}
LAYOUT_FLAGS["--micro-batches"] = "accumulation"


def pair(name, programs, flags, verdict, *places, both="", ref="", **fields):
    ref_run = Run(programs[0], (*both.split(), *ref.split()))
    test_run = Run(programs[1], (*both.split(), *flags.split()))
    layout = "+".join(name for flag, name in LAYOUT_FLAGS.items() if flag in test_run.flags) or "single"
    if test_run.program == "llama" and "--tp" in test_run.flags:
        # A GradScaler refuses a mix of plain tensors and DTensors.
        fields.setdefault("precisions", ("fp32", "bf16", "autocast"))
    accepted = tuple((phase, tensor) for phase, *tensors in map(str.split, places) for tensor in tensors)
    return Case(f"{programs[1]}-{name}", layout, ref_run, test_run, verdict, places=accepted, **fields)


def healthy(name, programs, flags, **fields):
    return pair(f"{name}-healthy", programs, flags, "rounding", **fields)


def look_alike(kind, programs, flags, **fields):
    return healthy(kind, programs, flags, kind=kind, **fields)


def bug(name, programs, flags, fault, *places, **fields):
    kind = fault.partition(":")[0]
    fields.setdefault("kind", "unexplained" if kind == "attention_scale" else kind)  # it has no signature of its own
    return pair(f"{name}-{fault.replace(':', '-')}", programs, f"{flags} --fault {fault}", "bug", *places, **fields)


def setup(name, programs, flags, kind, *places, hides=None, after_alignment="rounding", **fields):
    """A set-up difference; and the same with the fault `hides` behind it, which only alignment may reveal."""
    named = "hidden_default" if kind.endswith(("_setting", "_threshold")) else kind
    yield pair(
        f"{name}-{kind}", programs, flags, "setup", *places, kind=named, after_alignment=after_alignment, **fields
    )
    if hides:
        yield bug(f"{name}-{kind}-hides", programs, flags, *hides, behind=kind, **fields)


LOSS, ANY_GRAD, ANY_UPDATE, ANY_INIT = "loss loss", "grad *", "update *", "init *"
NORM, INPUT = "norm *", "input *"
GPT_ATTENTION = "forward layers.0.attn layers.0.attn.dropout layers.0.attn.out"
GPT_OUT = "forward layers.0.attn.out layers.0.attn"
GPT_UP = "backward layers.{last}.mlp.up layers.{last}.mlp layers.{last}.norm2"
GPT_DOWN = "backward layers.{last}.mlp.down layers.{last}.mlp layers.{last}.mlp.act"
LLAMA_ATTENTION = "forward layers.0.self_attn layers.0.self_attn.o_proj"
LLAMA_OUT = f"{LLAMA_ATTENTION} layers.0.mlp_norm"
LLAMA_UP = "backward layers.{last}.mlp.gate_proj layers.{last}.mlp.up_proj layers.{last}.mlp layers.{last}.mlp_norm"
LLAMA_DOWN = "backward layers.{last}.mlp.down_proj layers.{last}.mlp"
MIXTURE = "forward layers.0.mlp layers.0.mlp.experts.*"
TP2, SP2, DP2, FSDP2 = "--tp 2", "--tp 2 --sp", "--dp 2", "--dp 2 --fsdp"
CP2, PP2, EP2, ZERO2 = "--cp 2", "--pp 2 --micro-batches 2", "--dp 2 --ep 2", "--dp 2 --zero flat"

TENSOR_PARALLEL = [
    healthy("same", GPT, ""),
    healthy("tp2", GPT, TP2),
    healthy("tp4", GPT, "--tp 4"),
    healthy("tp8", GPT, "--tp 8"),
    healthy("tp2-zero-biases", GPT, TP2, both="--biases zero"),
    healthy("tp2-untied-alibi", GPT, TP2, both="--untied --alibi"),
    healthy("tp2-interleaved", GPT, TP2, both="--qkv interleaved"),
    healthy("tp2-interleaved-from-blocks", GPT, f"{TP2} --qkv interleaved"),
    healthy("tp2-fused-from-separate", GPT, TP2, ref="--qkv separate"),
    healthy("tp2-uneven-vocab", GPT, TP2, both="--vocab 97"),
    healthy("tp2-masked-padding", GPT, f"{TP2} --pad-vocab 32 --mask-padding"),
    healthy("tp2-smoothing", GPT, TP2, both="--label-smoothing 0.1"),
    healthy("tp2-recompute", GPT, f"{TP2} --recompute non-reentrant"),
    healthy("tp2-reentrant", GPT, f"{TP2} --recompute reentrant"),
    healthy("tp2-sgd-unclipped", GPT, TP2, both="--optimizer sgd --clip 0"),
    healthy("recompute-dropout", GPT, "--recompute non-reentrant", both="--dropout 0.1"),
    healthy("tp4-from-tp2", GPT, "--tp 4", ref=TP2),
    healthy("tp2", SLICED, TP2),
    healthy("tp2-tied", SLICED, TP2, both="--tied"),
    healthy("tp2-fused", SLICED, f"{TP2} --fuse blocks"),
    healthy("tp4-interleaved", SLICED, "--tp 4 --fuse interleaved"),
    healthy("tp3-uneven", SLICED, "--tp 3", both="--vocab 97"),
    healthy("tp3-uneven-fused", SLICED, "--tp 3 --fuse blocks"),
    healthy("tp2-shared-kv", SLICED, TP2, both="--kv-heads 1"),
    healthy("tp2", LLAMA, TP2),
    healthy("tp4-tied", LLAMA, "--tp 4", both="--tied"),
    healthy("tp2-loss-parallel", LLAMA, f"{TP2} --loss-parallel"),
    healthy("tp2-qk-norm", LLAMA, TP2, both="--qk-norm"),
    healthy("tp2", MLP, TP2),
    healthy("tp3-uneven", MLP, "--tp 3"),
    bug("tp2", GPT, TP2, "output_not_reduced", GPT_OUT),
    bug("tp2", GPT, TP2, "output_reduced_twice", GPT_OUT),
    bug("tp2", GPT, TP2, "input_grad_not_reduced", GPT_UP),
    bug("tp4-from-tp2", GPT, "--tp 4", "input_grad_not_reduced", GPT_UP, ref=TP2),
    bug("tp2-recompute", GPT, f"{TP2} --recompute non-reentrant", "input_grad_not_reduced", GPT_UP),
    bug("tp2", GPT, TP2, "input_grad_not_reduced:head", "backward head norm"),
    bug("tp2", GPT, TP2, "grad_reduced_twice", GPT_DOWN),
    bug("tp2", GPT, TP2, "bias_added_n_times", GPT_OUT),
    bug("tp2-zero-biases", GPT, TP2, "bias_added_n_times", GPT_OUT, both="--biases zero"),
    bug("tp2", GPT, TP2, "fused_weight_split_wrong", "init layers.0.attn.qkv.*", f"{GPT_ATTENTION} layers.0.attn.qkv"),
    bug("tp2", GPT, TP2, "wrong_slice_loaded", ANY_INIT),
    bug("tp2", GPT, TP2, "local_head_index", GPT_ATTENTION, both="--alibi"),
    bug("tp2", GPT, TP2, "attention_scale", GPT_ATTENTION),
    bug("tp2", GPT, TP2, "embedding_mask_edge", "forward embed"),
    bug("tp2", GPT, TP2, "vocab_loss_local", LOSS),
    bug("tp2", GPT, TP2, "vocab_loss_local:smoothing", LOSS, both="--label-smoothing 0.1"),
    bug("tp2", GPT, TP2, "grad_norm_partial", NORM),
    bug("tp2", GPT, TP2, "grad_norm_counts_replicas", NORM),
    bug("tp2", GPT, TP2, "clip_on_one_rank", NORM, ANY_GRAD, ANY_UPDATE),
    bug("tp2", GPT, TP2, "overflow_skip_not_shared", ANY_UPDATE, both="--scale-loss --overflow-step 2"),
    bug("tp2", GPT, TP2, "shards_same_init", ANY_INIT, both="--init sharded", behind="init_by_layout"),
    bug("tp2", GPT, TP2, "dropout_seed_wrong_group", GPT_ATTENTION, both="--dropout 0.1", behind="dropout_streams"),
    bug(
        "tp2",
        GPT,
        TP2,
        "dropout_seed_wrong_group:replicated",
        "forward layers.0.dropout layers.0",
        both="--dropout 0.1",
        behind="dropout_streams",
    ),
    bug(
        "recompute",
        GPT,
        "--recompute non-reentrant",
        "recompute_mismatch",
        "backward layers.{last} layers.{last}.*",
        both="--dropout 0.1",
    ),
    bug("tp2", SLICED, TP2, "output_not_reduced", LLAMA_OUT),
    bug("tp2", SLICED, TP2, "output_reduced_twice", LLAMA_OUT),
    bug("tp2", SLICED, TP2, "input_grad_not_reduced", LLAMA_UP),
    bug("tp2", SLICED, TP2, "grad_reduced_twice", LLAMA_DOWN),
    bug("tp2", SLICED, TP2, "attention_scale", LLAMA_ATTENTION),
    bug("tp3-uneven", SLICED, "--tp 3", "embedding_mask_edge", "forward embed_tokens layers.0 layers.0.attn_norm"),
    bug(
        "tp2",
        SLICED,
        f"{TP2} --fuse blocks",
        "fused_weight_split_wrong",
        "init layers.0.self_attn.[qkv]_proj.weight",
        f"{LLAMA_ATTENTION} layers.0.self_attn.[qkv]_proj",
    ),
    bug("tp2", SLICED, TP2, "grad_norm_partial", NORM),
    bug("tp2", LLAMA, TP2, "output_not_reduced", "forward layers.0.mlp.down_proj layers.0.mlp"),
    bug("tp2", LLAMA, TP2, "attention_scale", LLAMA_ATTENTION),
    bug("tp2", LLAMA, TP2, "replicated_grad_not_reduced", "grad *.[qk]_norm.weight", both="--qk-norm"),
    bug("tp2", MLP, TP2, "bias_added_n_times", "forward 1 1.contract"),
    bug("tp2", MLP, TP2, "input_grad_not_reduced", "backward {depth} {depth}.expand"),
]

SEQUENCE_AND_CONTEXT_PARALLEL = [
    healthy("sp2", GPT, SP2),
    healthy("sp4-recompute", GPT, "--tp 4 --sp --recompute non-reentrant"),
    healthy("sp2-fp8", GPT, SP2, both="--fp8"),
    healthy("sp2", LLAMA, SP2),
    healthy("cp2", LLAMA, CP2),
    healthy("cp2-odd-chunks", LLAMA, CP2, both="--seq 18"),
    healthy("cp2-zigzag", LLAMA, f"{CP2} --zigzag"),
    healthy("cp2-zigzag-dp2", LLAMA, f"{CP2} --zigzag {DP2}"),
    bug("sp2", GPT, SP2, "replicated_grad_not_reduced", "grad *norm* *.out.bias *.down.bias positions.weight"),
    bug("sp2", GPT, SP2, "exchange_wrong_axis", "forward layers.0.attn.qkv"),
    bug("sp2", GPT, SP2, "backward_wrong_shard", GPT_DOWN),
    bug("sp2", GPT, SP2, "fp8_scale_not_shared", "forward layers.0.attn.qkv", both="--fp8"),
    bug("cp2", LLAMA, CP2, "position_offset_missing", LLAMA_ATTENTION),
    bug("cp2", LLAMA, f"{CP2} --zigzag", "position_offset_missing:zigzag", LLAMA_ATTENTION),
    bug("cp2", LLAMA, CP2, "cp_keys_dropped", LLAMA_ATTENTION, both="--seq 18"),
    bug("cp2", LLAMA, CP2, "label_shift_after_split", LOSS, INPUT),
    bug(
        "cp2", LLAMA, CP2, "backward_wrong_shard:cp", "backward layers.{last}.self_attn layers.{last}.self_attn.[qkv]_*"
    ),
    bug("cp2", LLAMA, CP2, "grad_wrong_divisor", ANY_GRAD),
]

DATA_PARALLEL = [
    healthy("dp2", GPT, DP2),
    healthy("dp3-uneven-rows", GPT, "--dp 3"),
    healthy("dp2-tp2-sp", GPT, f"{DP2} {SP2}"),
    healthy("accumulate3", GPT, "--micro-batches 3"),
    healthy("accumulate4-from-2", GPT, "--micro-batches 4 --rows shuffled", ref="--micro-batches 2"),
    healthy("zero2", GPT, ZERO2),
    healthy("zero2-tp2", GPT, f"{ZERO2} {TP2}"),
    healthy("zero2-master-weights", GPT, ZERO2, both="--master-weights", ref="--zero flat", precisions=BF16),
    healthy("ddp2", LLAMA, DP2),
    healthy("ddp2-strided-accumulate2", LLAMA, f"{DP2} --rows strided --micro-batches 2"),
    healthy("ddp4-shuffled", LLAMA, "--dp 4 --rows shuffled"),
    healthy("ddp2-zero", LLAMA, f"{DP2} --zero torch"),
    healthy("fsdp2", LLAMA, FSDP2),
    healthy("fsdp3-uneven-tied", LLAMA, "--dp 3 --fsdp", both="--tied"),
    healthy("fsdp2-accumulate2", LLAMA, f"{FSDP2} --micro-batches 2"),
    healthy("fsdp2-tp2", LLAMA, f"{FSDP2} {TP2}"),
    healthy("fsdp2-lamb", LLAMA, FSDP2, both="--optimizer lamb"),
    healthy("fsdp2-from-ddp2", LLAMA, FSDP2, ref=DP2),
    healthy("zero2-tp2-fused", SLICED, f"{ZERO2} {TP2} --fuse blocks"),
    healthy("dp2", MLP, f"{DP2} --rows strided"),
    bug("dp2", GPT, DP2, "replica_init_differs", ANY_INIT),
    bug("dp2", GPT, DP2, "batch_wrong_rank", INPUT),
    bug("dp2-tp2", GPT, f"{DP2} {TP2}", "batch_wrong_rank:tp", INPUT, "forward embed"),
    bug("dp2", GPT, DP2, "dp_grad_not_synced", ANY_GRAD),
    bug("dp2", GPT, DP2, "grad_wrong_divisor", ANY_GRAD),
    bug("dp2", GPT, DP2, "buffer_race", ANY_GRAD),
    bug("accumulate3", GPT, "--micro-batches 3", "mean_of_means", LOSS, "backward head"),
    bug("accumulate3", GPT, "--micro-batches 3", "loss_not_divided", LOSS, ANY_GRAD),
    bug("accumulate3", GPT, "--micro-batches 3", "accumulation_lost", ANY_GRAD),
    bug("accumulate3", GPT, "--micro-batches 3", "accumulation_lost:never_cleared", ANY_GRAD),
    bug("zero2", GPT, ZERO2, "stale_params", ANY_UPDATE),
    bug("zero2", GPT, ZERO2, "grad_norm_partial", NORM),
    bug("zero2-tp2", GPT, f"{ZERO2} {TP2}", "input_grad_not_reduced", GPT_UP),
    bug("ddp4", LLAMA, "--dp 4 --rows shuffled", "mean_of_means", LOSS, "backward lm_head"),
    bug("ddp2", LLAMA, f"{DP2} --rows strided --micro-batches 2", "dp_grad_not_synced", ANY_GRAD),
    bug("ddp2", LLAMA, f"{DP2} --rows strided --micro-batches 2", "dp_grad_not_synced:late", ANY_GRAD),
    bug("ddp2-zero", LLAMA, f"{DP2} --zero torch", "grad_wrong_divisor", ANY_GRAD),
    bug("fsdp2", LLAMA, FSDP2, "grad_wrong_divisor", ANY_GRAD),
    bug("fsdp2", LLAMA, FSDP2, "grad_norm_partial", NORM),
    bug("fsdp2", LLAMA, FSDP2, "optimizer_sees_shard", ANY_UPDATE, both="--optimizer lamb"),
    bug("fsdp2-tp2", LLAMA, f"{FSDP2} {TP2}", "attention_scale", LLAMA_ATTENTION),
    bug("dp2", MLP, f"{DP2} --rows strided", "dp_grad_not_synced", ANY_GRAD),
]

PIPELINE_AND_EXPERT_PARALLEL = [
    healthy("pp2", GPT, PP2),
    healthy("pp2-untied-zero-biases", GPT, PP2, both="--untied --biases zero"),
    healthy("pp2-tp2-sp", GPT, f"{PP2} {SP2}"),
    healthy("pp2-dp2-tp2", GPT, f"{PP2} {DP2} {TP2}"),
    healthy("pp2", PIPELINE, PP2),
    healthy("pp2-1f1b-tied", PIPELINE, "--pp 2 --micro-batches 4 --schedule 1f1b", both="--tied"),
    healthy("pp2-dp2", PIPELINE, f"{PP2} {DP2}"),
    healthy("ep2", MOE, EP2),
    healthy("ep2-dp4", MOE, "--dp 4 --ep 2"),
    healthy("ep2-tp2", MOE, f"{EP2} {TP2}"),
    bug("pp2", GPT, PP2, "tied_grad_not_synced", "grad embed.weight head.weight"),
    bug("pp2", GPT, PP2, "stage_grad_rescaled", "backward layers.{before_half} layers.{half}"),
    bug("pp2", GPT, PP2, "wrong_slice_loaded:stage", "init layers.*"),
    bug("pp2", GPT, PP2, "grad_norm_partial", NORM),
    bug("pp2", PIPELINE, PP2, "grad_wrong_divisor:schedule", ANY_GRAD),
    bug("pp2", PIPELINE, PP2, "tied_grad_not_synced", "grad embed_tokens.weight lm_head.weight", both="--tied"),
    bug("ep2", MOE, EP2, "expert_grad_scale", "grad *.experts.*"),
    bug("ep2", MOE, EP2, "aux_loss_scale", LOSS, "backward *.router", "grad *.router.weight"),
    bug("ep2", MOE, EP2, "wrong_slice_loaded:experts", "init *.experts.*"),
    bug("ep2", MOE, EP2, "exchange_wrong_axis:experts", MIXTURE),
    bug("ep2", MOE, EP2, "expert_out_of_reach", f"{MIXTURE} layers.0.mlp.router", kind="unexplained"),
]

REAL_PROGRAMS = [
    healthy("infer-tp2", SLICED, TP2, both="--infer"),
    healthy("infer-tp2", LLAMA, TP2, both="--infer"),
    healthy("infer-dp2", MLP, DP2, both="--infer"),
    healthy("tp2-eval-first", GPT, f"{TP2} --first eval"),
    healthy("tp2-warm-up", GPT, f"{TP2} --first warm-up", ref="--first eval"),
    healthy("fsdp2-eval-first", LLAMA, FSDP2, both="--first eval"),
    healthy("tp2-two-optimizers", GPT, TP2, both="--optimizer adamw+sgd"),
    healthy("tp2-two-optimizers-from-one", GPT, f"{TP2} --optimizer adamw+adamw"),
    healthy("tp2-fused-optimizer", GPT, f"{TP2} --kernel fused"),
    healthy("ddp2-foreach-optimizer", LLAMA, f"{DP2} --kernel foreach"),
    healthy("tp2-frozen", GPT, TP2, both="--freeze layers.0"),
    healthy("ddp2-lora", LLAMA, DP2, both="--lora 4"),
    healthy("fsdp2-lora", LLAMA, FSDP2, both="--lora 4"),
    healthy("tp2-lr-from-zero", GPT, TP2, both="--warmup 8"),
    bug("infer-tp2", SLICED, TP2, "output_not_reduced", LLAMA_OUT, both="--infer"),
    bug("infer-tp2", LLAMA, TP2, "attention_scale", LLAMA_ATTENTION, both="--infer"),
    bug("tp2-warm-up", GPT, f"{TP2} --first warm-up", "grad_reduced_twice", GPT_DOWN, ref="--first eval"),
    bug("tp2-two-optimizers", GPT, TP2, "input_grad_not_reduced", GPT_UP, both="--optimizer adamw+sgd"),
    bug("ddp2-lora", LLAMA, DP2, "dp_grad_not_synced", "grad *.lora_*", both="--lora 4"),
    bug("tp2-lr-from-zero", GPT, TP2, "bias_added_n_times", GPT_OUT, both="--warmup 8"),
]

# A CPU has no TF32 and no atomic additions. oneDNN's coarse products, where it has them, and shuffled sums stand in.
LOOK_ALIKES = [
    look_alike("reduction_order", GPT, "--tp 4 --micro-batches 4", both="--seq 64"),
    look_alike("chaotic_drift", GPT, TP2, both="--lr 0.03", steps=20),
    look_alike("topk_flip", MOE, f"{EP2} {TP2}", both="--experts 8 --top-k 1 --seq 64"),
    look_alike("adam_sign", SLICED, TP2, both="--lr 0.05 --clip 0"),
    look_alike("zero_gradient", GPT, TP2, both="--qkv separate"),
    look_alike("loss_scale_skip", GPT, TP2, both="--scale-loss --overflow-step 2"),
    look_alike("nondeterministic_kernel", MLP, DP2, both="--unordered-sums"),
    look_alike("coarse_norm_rounding", GPT, PP2, both="--coarse-norm", precisions=BF16),
    look_alike("tf32_in_fp32", SLICED, TP2, both="--matmul-precision medium", precisions=FP32),
    # Only its log differs, so the tensors that `check` compares must agree.
    look_alike("logged_value_differs", GPT, f"{DP2} --log-local-loss"),
]

# The first three leave the ranks' copies in agreement. The last shows even where the difference cannot be pinned.
GPT_SCALE, LLAMA_SCALE = ("attention_scale", GPT_ATTENTION), ("attention_scale", LLAMA_ATTENTION)
DIVISOR, UNSYNCED = ("grad_wrong_divisor", ANY_GRAD), ("dp_grad_not_synced", ANY_GRAD)
EMBEDDING = "init embed.weight head.weight"

SETUP_DIFFERENCES = [
    *setup("tp2", GPT, f"{TP2} --pad-vocab 32", "vocab_padding", EMBEDDING, hides=GPT_SCALE),
    *setup("tp2-drawn", GPT, TP2, "vocab_padding", EMBEDDING, both="--pad-vocab 32 --draw-padding --qkv interleaved"),
    *setup("tp2", GPT, TP2, "init_by_layout", ANY_INIT, both="--init sharded --qkv separate", hides=GPT_SCALE),
    *setup("tp2-fused", GPT, TP2, "init_by_layout", ANY_INIT, both="--init sharded", after_alignment=None),
    *setup("tp2", GPT, TP2, "dropout_streams", GPT_ATTENTION, both="--dropout 0.1", hides=GPT_SCALE),
    *setup("ddp2", LLAMA, f"{DP2} --rows own-part", "data_order", INPUT, hides=DIVISOR),
    *setup("ddp2", LLAMA, f"{DP2} --batch 16", "global_batch", INPUT, hides=UNSYNCED, after_alignment=None),
    *setup("dp2", GPT, f"{DP2} --schedule-per-process", "lr_schedule_by_world", both="--warmup 8", hides=DIVISOR),
    *setup(
        "zero2",
        GPT,
        "--master-weights",
        "master_precision",
        both=ZERO2,
        hides=("stale_params", ANY_UPDATE),
        after_alignment=None,
        precisions=BF16,
    ),
    *setup(
        "ddp2",
        LLAMA,
        f"{DP2} --precision autocast",
        "precision_flags",
        hides=UNSYNCED,
        precisions=FP32,
    ),
    *setup("fsdp2", LLAMA, f"{FSDP2} --reduce-in-bf16", "precision_flags", after_alignment=None, precisions=FP32),
    *setup("dp2", GPT, f"{DP2} --decay-all", "weight_decay_groups", hides=DIVISOR),
    *setup("zero2", GPT, f"{ZERO2} --decay-all", "weight_decay_groups", after_alignment=None),
    *setup(
        "ep2",
        MOE,
        f"{EP2} --balance-coefficient 0.5",
        "hidden_default",
        hides=("expert_grad_scale", "grad *.experts.*"),
    ),
    *setup("tp2", GPT, f"{TP2} --beta2 0.999", "optimizer_setting", hides=GPT_SCALE),
    *setup("tp2", SLICED, f"{TP2} --lr 0.01", "optimizer_setting"),
    *setup("tp2", GPT, f"{TP2} --norm-eps 1e-3", "module_setting", hides=GPT_SCALE),
    *setup("tp2", LLAMA, f"{TP2} --rope-base 500", "module_setting", hides=LLAMA_SCALE),
    *setup("tp2", GPT, f"{TP2} --clip 0.1", "clip_threshold", hides=GPT_SCALE, after_alignment=None),
    bug("dp2-logged_value_differs-hides", GPT, f"{DP2} --log-local-loss", *DIVISOR),
]

CASES = [
    *TENSOR_PARALLEL,
    *SEQUENCE_AND_CONTEXT_PARALLEL,
    *DATA_PARALLEL,
    *PIPELINE_AND_EXPERT_PARALLEL,
    *REAL_PROGRAMS,
    *LOOK_ALIKES,
    *SETUP_DIFFERENCES,
]
BY_ID = {case.id: case for case in CASES}
