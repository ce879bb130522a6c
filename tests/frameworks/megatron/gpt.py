"""A tiny GPT on Megatron Core's own model, buffers, optimizers and schedules, with the flags of `pretrain_gpt.py`.

The `megatron-core` package holds no training loop, so this is one. It knows nothing of shardcheck.
"""

import argparse
import functools
import os
import re
import zlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.tensor_parallel.layers import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

TOKENS, LENGTH, STEPS = 100, 16, 4
NUMBERS = {
    "tensor-model-parallel-size": 1,
    "pipeline-model-parallel-size": 1,
    "num-virtual-stages-per-pipeline-rank": 0,
    "expert-model-parallel-size": 1,
    "num-experts": 0,
    "num-layers": 2,
    "micro-batch-size": 2,
    "global-batch-size": 4,
    "make-vocab-size-divisible-by": 8,
    "hidden-dropout": 0.0,
    "clip-grad": 1.0,
    "initial-loss-scale": 1024.0,
}
SWITCHES = ("bf16", "fp16", "swiglu", "sequence-parallel", "use-cpu-initialization", "use-distributed-optimizer")
SWITCHES += ("weights-by-name",)  # which `pretrain_gpt.py` lacks


def parse_flags():
    parser = argparse.ArgumentParser()
    for name, default in NUMBERS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args()


def configure(flags):
    dtype = torch.bfloat16 if flags.bf16 else torch.float16 if flags.fp16 else torch.float32
    return TransformerConfig(
        **{name: value for name, value in vars(flags).items() if name in TransformerConfig.__dataclass_fields__},
        virtual_pipeline_model_parallel_size=flags.num_virtual_stages_per_pipeline_rank or None,
        num_moe_experts=flags.num_experts or None,
        add_bias_linear=not flags.num_experts,
        hidden_size=32,
        num_attention_heads=4,
        attention_dropout=flags.hidden_dropout,
        gated_linear_unit=flags.swiglu,
        activation_func=torch.nn.functional.silu if flags.swiglu else torch.nn.functional.gelu,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,
        batch_p2p_comm=False,
        finalize_model_grads_func=finalize_model_grads,
    )


def draw_weights_by_name(model):
    """The same matrices under any layout. Stages number their layers from 0, and ranks their experts."""
    ranks, rank = parallel_state.get_tensor_model_parallel_world_size(), parallel_state.get_tensor_model_parallel_rank()
    for name, weight in ((name, weight) for name, weight in model.named_parameters() if weight.dim() == 2):
        key = name.replace("output_layer", "embedding.word_embeddings")
        if found := re.match(r"decoder\.layers\.(\d+)(.*?)(?:local_experts\.(\d+)(.*))?$", name):
            layer = model.decoder.layers[int(found[1])]
            expert = found[3] and layer.mlp.local_expert_indices[int(found[3])]
            key = f"{layer.layer_number} {found[2]} {expert} {found[4]}"
        shape, axis, parts = list(weight.shape), weight.partition_dim, ranks if weight.tensor_model_parallel else 1
        shape[axis] *= parts
        whole = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
        weight.detach().copy_(whole.chunk(parts, axis)[rank % parts])


def build_chunk(flags, config, stage):
    multiple = flags.make_vocab_size_divisible_by * flags.tensor_model_parallel_size
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts),
        vocab_size=-(-TOKENS // multiple) * multiple,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=True,
        vp_stage=stage,
    )
    for parameter in model.parameters():
        set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if flags.weights_by_name:
        draw_weights_by_name(model)
    if flags.bf16 or flags.fp16:
        model = Float16Module(config, model)
    buffers = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=flags.use_distributed_optimizer
    )
    return DistributedDataParallel(config, buffers, model)


def micro_batches(flags, step):
    rows = torch.randint(TOKENS, (flags.global_batch_size, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    return rows.split(flags.micro_batch_size)[rank::ranks]


def mean_loss(losses):
    return losses.float().mean(), {}


def forward_step(batches, model):
    rows = next(batches)
    tokens, labels = rows[:, :-1].clone(), rows[:, 1:].clone()
    positions = torch.arange(LENGTH).repeat(len(rows), 1)
    future = torch.ones(len(rows), 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    if parallel_state.get_pipeline_model_parallel_rank() and parallel_state.get_tensor_model_parallel_rank():
        tokens = None  # Megatron-LM's loop sends them only to the first stage
    return model(tokens, positions, future, labels=labels), mean_loss


def main():
    flags = parse_flags()
    moe_utils.te_general_gemm = None  # release 0.16.1 defines this name only with Transformer Engine
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend="gloo", **alone)
    config = configure(flags)
    stages = config.virtual_pipeline_model_parallel_size
    parallel_state.initialize_model_parallel(
        flags.tensor_model_parallel_size,
        flags.pipeline_model_parallel_size,
        stages,
        expert_model_parallel_size=flags.expert_model_parallel_size,
    )
    model_parallel_cuda_manual_seed(1234 + 100 * parallel_state.get_pipeline_model_parallel_rank())
    chunks = [build_chunk(flags, config, stage) for stage in (range(stages) if stages else [None])]
    shared = {name: value for name, value in vars(flags).items() if name in OptimizerConfig.__dataclass_fields__}
    optimizer = get_megatron_optimizer(
        OptimizerConfig(**shared, lr=1e-3, params_dtype=config.params_dtype, hysteresis=1), chunks
    )
    config.grad_scale_func = optimizer.scale_loss
    schedule = functools.partial(get_forward_backward_func(), forward_step_func=forward_step, model=chunks)
    taken = 0
    for attempt in range(100):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        batches = micro_batches(flags, attempt)
        schedule(
            data_iterator=[iter(batches) for _ in chunks],
            num_microbatches=len(batches),
            seq_length=LENGTH,
            micro_batch_size=flags.micro_batch_size,
        )
        taken += optimizer.step()[0]
        if taken == STEPS:
            break


main()
