"""One adapter for each framework that hides its weights or gradients. A new one is a file and a row."""

import importlib
import sys

from .base import Adapter

# The framework's module, and the file and class of its adapter.
ADAPTERS = (
    ("torch.distributed.fsdp", "fsdp", "FlatSharding"),
    ("torch.distributed.fsdp", "fsdp", "FullyShard"),
    ("deepspeed", "zero", "DeepSpeed"),
    ("megatron.core", "megatron", "Megatron"),
    ("megatron.core", "megatron_fsdp", "MegatronFSDP"),
    ("megatron_fsdp", "megatron_fsdp", "MegatronFSDP"),
    ("transformer_engine.pytorch", "transformer_engine", "TransformerEngine"),
)


def detect() -> list[Adapter]:
    wanted = dict.fromkeys((file, name) for framework, file, name in ADAPTERS if sys.modules.get(framework))
    return [getattr(importlib.import_module(f"{__name__}.{file}"), name)() for file, name in wanted]
