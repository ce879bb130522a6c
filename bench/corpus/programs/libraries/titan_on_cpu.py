"""Lets torchtitan 0.3 run with no GPU. It comes before any other import of torchtitan."""

import importlib
import sys
import types
from unittest import mock

import torch

sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # needs Triton; never called
utils = importlib.import_module("torchtitan.tools.utils")
utils.device_type = "cpu"
utils.device_module = mock.Mock(
    current_device=lambda: 0,
    get_device_name=lambda *_: "cpu",
    memory_stats=lambda *_: {},
    get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1 << 34),
)
utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda _: 1e12

importlib.import_module("torchtitan.models.llama3.config_registry")  # the slow part, which a fork server does once
