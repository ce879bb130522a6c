"""What a run's arithmetic may depend on besides its program. Reports show what differs between two runs."""

import contextlib
import os
import platform
import sys

# Whole names only: any other variable may hold a secret, and a trace is passed around.
VARIABLES = """
    ATEN_CPU_CAPABILITY OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS MKL_CBWR MKL_ENABLE_INSTRUCTIONS
    ONEDNN_MAX_CPU_ISA DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE DNNL_DEFAULT_FPMATH_MODE PYTHONHASHSEED
    CUBLAS_WORKSPACE_CONFIG CUBLASLT_WORKSPACE_SIZE CUDA_DEVICE_MAX_CONNECTIONS CUDA_LAUNCH_BLOCKING
    NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_BLAS_PREFER_CUBLASLT TORCH_BLAS_PREFER_HIPBLASLT
    TORCH_CUDNN_SDPA_ENABLED TORCH_CUDNN_V8_API_DISABLED PYTORCH_TUNABLEOP_ENABLED PYTORCH_MPS_FAST_MATH
    TORCH_COMPILE_DISABLE TORCHDYNAMO_DISABLE TORCHINDUCTOR_MAX_AUTOTUNE TORCHINDUCTOR_FREEZING
    TORCHINDUCTOR_EMULATE_PRECISION_CASTS TRITON_F32_DEFAULT TRITON_INTERPRET
    NCCL_ALGO NCCL_PROTO NCCL_NVLS_ENABLE NCCL_COLLNET_ENABLE NCCL_MIN_NCHANNELS NCCL_MAX_NCHANNELS
    NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_FLASH_ATTN NVTE_FUSED_ATTN NVTE_UNFUSED_ATTN NVTE_APPLY_QK_LAYER_SCALING
    FLASH_ATTENTION_DETERMINISTIC ACCELERATE_MIXED_PRECISION ACCELERATE_DYNAMO_BACKEND
    ACCELERATE_GRADIENT_ACCUMULATION_STEPS VLLM_BATCH_INVARIANT VLLM_ATTENTION_BACKEND
"""
KERNELS = (
    "apex",
    "flash_attn",
    "liger_kernel",
    "transformer_engine",
    "xformers",
)  # it matters if only one run has them
LONGEST = 80


def _version(name: str) -> str | None:
    with contextlib.suppress(Exception):  # a lazy module may run anything for a name that it lacks
        module = sys.modules[name]
        # The lazy modules of Hugging Face keep it in `_objects`, and listing their names takes 0.2 s.
        version = vars(module).get("__version__") or vars(module).get("_objects", {}).get("__version__")
        if version is None and "__version__" in dir(module):
            version = module.__version__
        return str(version)[:LONGEST] if isinstance(version, str) else None
    return None


def packages() -> dict[str, str]:
    """Those that the program has imported, which need not be the installed ones."""
    names = {name for name in list(sys.modules) if "." not in name and not name.startswith("_")}
    names = (names - sys.stdlib_module_names - {"shardcheck"}) | {"megatron.core"}
    kernels = {name: "imported" if sys.modules.get(name) else "not imported" for name in KERNELS}
    found = {name: version for name in sorted(names) if (version := _version(name))}
    return {"Python": platform.python_version()} | kernels | found


def variables() -> dict[str, str]:
    return {name: os.environ[name][:LONGEST] for name in VARIABLES.split() if name in os.environ}


def machine() -> dict[str, str]:
    found = {"architecture": platform.machine()}
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="utf-8") as lines:
        found["CPU"] = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return found
