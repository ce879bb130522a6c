"""python bench/guard/gpu.py [-v]: a `check` with CUDA, NCCL, pinned memory and Triton, under each level of guard."""

import sys

from jobs import case, project

PROGRAM = "train.py --device cuda"
TEST = f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 {PROGRAM} --compile && rm -rf run"
CACHES = "export TRITON_CACHE_DIR=$PWD/triton TORCHINDUCTOR_CACHE_DIR=$PWD/inductor; mkdir -p triton inductor"

with project():
    results = [case("the reference", f"shardcheck record -o ref --steer -- python {PROGRAM}")]
    for level in ("overlay", "landlock", "redirect"):
        check = f"SHARDCHECK_GUARD={level} shardcheck check --ref ref --test '{TEST}' --timeout 100"
        results.append(
            case(level, f"{CACHES}; rm -rf triton/* inductor/*; {check}; find triton -name '*.cubin' | grep .")
        )
sys.exit(not all(results))
