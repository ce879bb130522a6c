"""Runs a Megatron program with changes made in memory, so that its source stays as it is.

python planted.py CHANGE[,CHANGE...] PROGRAM FLAGS...
"""

import functools
import os
import runpy
import sys

import torch

LAYER = 2  # where a fault of one layer goes, counted from 1


def after(owner, name, change):
    """Call `change(self)` after each call of a method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self, *args, **kwargs):
        original(self, *args, **kwargs)
        change(self)

    setattr(owner, name, method)


def in_one_layer(change):
    from megatron.core.transformer.transformer_layer import TransformerLayer

    after(TransformerLayer, "__init__", lambda layer: layer.layer_number == LAYER and change(layer))


def during(module, owner, name, replacement):
    """Replace `owner.name` for the length of each forward of `module`."""
    forward, original = module.forward, getattr(owner, name)

    def changed(*args, **kwargs):
        setattr(owner, name, replacement)
        try:
            return forward(*args, **kwargs)
        finally:
            setattr(owner, name, original)

    module.forward = changed


def input_grad_not_reduced():
    from megatron.core.tensor_parallel import layers

    def plant(layer):
        layer.mlp.linear_fc1.allreduce_dgrad = False
        during(layer.mlp.linear_fc1, layers, "copy_to_tensor_model_parallel_region", lambda x, group=None: x)

    in_one_layer(plant)


def output_not_reduced():
    from megatron.core.tensor_parallel import layers

    reduce = "reduce_from_tensor_model_parallel_region"
    in_one_layer(lambda layer: during(layer.self_attention.linear_proj, layers, reduce, lambda x, group=None: x))


def bias_added_n_times():
    def plant(layer):
        linear, forward = layer.mlp.linear_fc2, layer.mlp.linear_fc2.forward

        def with_every_ranks_bias(*args, **kwargs):
            output, bias = forward(*args, **kwargs)
            return output + (layer.config.tensor_model_parallel_size - 1) * bias.detach(), bias

        linear.forward = with_every_ranks_bias

    in_one_layer(plant)


def replicated_grad_not_reduced():
    """Under sequence parallelism, one norm's gradients are not summed over the ranks."""

    def plant(layer):
        for parameter in layer.pre_mlp_layernorm.parameters():
            parameter.sequence_parallel = False

    in_one_layer(plant)


def grad_wrong_divisor():
    from megatron.core.distributed import DistributedDataParallel

    after(DistributedDataParallel, "finish_grad_sync", lambda model: model.scale_gradients(2.0))


def expert_grad_not_averaged():
    """An expert gets the tokens of all data-parallel ranks, and its gradient is not divided by their number."""
    from megatron.core.distributed import DistributedDataParallel

    def plant(model):
        for buffer in model.expert_parallel_buffers:
            buffer.gradient_scaling_factor = 1.0
            for bucket in buffer.buckets:
                bucket.gradient_scaling_factor = 1.0

    after(DistributedDataParallel, "__init__", plant)


def tied_grad_not_synced():
    import megatron.core.distributed  # noqa: F401

    sys.modules["megatron.core.distributed.finalize_model_grads"]._allreduce_word_embedding_grads = lambda *a, **k: None


def grad_norm_partial():
    from megatron.core.optimizer import optimizer

    def local_norm(gradients, *args, **kwargs):
        return float(torch.linalg.vector_norm(torch.stack([gradient.norm() for gradient in gradients])))

    optimizer.get_grad_norm_fp32 = local_norm


def label_smoothing():
    """No fault of ours: it switches on an argument of Megatron's loss that `pretrain_gpt.py` has no flag for."""
    from megatron.core import tensor_parallel

    loss = tensor_parallel.vocab_parallel_cross_entropy
    tensor_parallel.vocab_parallel_cross_entropy = functools.partial(loss, label_smoothing=0.1)


def gathered_logits():
    """No fault of ours: the model gathers its logits, and still takes them for one rank's share in the loss."""
    from megatron.core.models.gpt import GPTModel

    GPTModel.__init__ = functools.partialmethod(GPTModel.__init__, parallel_output=False)


def gpu_streams():
    """No fault: as on a GPU, a small weight moves the generator equally far whatever its size."""

    def normal_(tensor, mean=0.0, std=1.0):
        stream = torch.Generator().manual_seed(int(torch.randint(1 << 30, ())))
        with torch.no_grad():
            return tensor.copy_(torch.normal(mean, std, tensor.shape, generator=stream))

    torch.nn.init.normal_ = normal_


def plain_router():
    """No fault of ours: before 0.19.0 the router reads a name that is defined only with Transformer Engine."""
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None


def whole_experts():
    """No fault of ours: tensor parallelism leaves the experts unsplit."""
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    whole = {"expert_tensor_parallel_size": 1}
    parallel_state.initialize_model_parallel = functools.partial(parallel_state.initialize_model_parallel, **whole)
    TransformerConfig.__init__ = functools.partialmethod(TransformerConfig.__init__, **whole)


def sequence_parallel_norm():
    """No fault: PyTorch's norm, marked as Apex's is, for Megatron refuses sequence parallelism with its own wrapper."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def build(cls, config, hidden_size, eps=1e-5, **kwargs):
        norm = getattr(torch.nn, config.normalization)(hidden_size, eps=eps)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = build


if __name__ == "__main__":
    changes, sys.argv = sys.argv[1], sys.argv[2:]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    for name in changes.split(","):
        globals()[name]()
    runpy.run_path(sys.argv[0], run_name="__main__")
