"""The releases that a row runs on, over those of requirements-test.txt, and a fork server that has imported them."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.harness import launchers

from .case import HERE, PROGRAMS

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "shardcheck-corpus"
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}


@dataclass(frozen=True)
class Environment:
    imports: str = ""  # modules, or programs that can be preloaded
    pins: str = ""


TRAINER = "transformers.trainer transformers.models.llama.modeling_llama"
VISION = "torchvision==0.28.0 timm==1.0.32"
ARROW = "dill==0.4.1 multiprocess==0.70.19 pandas==3.1.2 pyarrow==27.0.0 xxhash==4.1.0"
DATASETS = f"datasets==5.2.0 {ARROW}"
HUB_1 = "huggingface_hub==1.28.0 httpx==0.28.1 httpcore==1.0.9"
METADATA = "importlib_metadata==10.2.0 zipp==4.1.2"
TRANSFORMERS_4_57 = "transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1"
TITAN = "torchtitan==0.3.0 torchdata==0.11.0 torch_checkpointing==0.1.1 tyro==1.0.17 spmd_types==0.2.3"
LIGHTNING = "lightning_utilities==0.15.3 torchmetrics==1.9.0"


def transformers_4(release, tokenizers, accelerate, more=""):
    pins = f"transformers=={release} tokenizers=={tokenizers} accelerate=={accelerate}"
    return Environment(TRAINER, f"{pins} huggingface_hub==0.36.0 kernels==0.9.0 {more}")


ENVIRONMENTS = {
    "torch": Environment(),
    "transformers": Environment(TRAINER),
    "deepspeed": Environment("deepspeed ds_ranks.py"),
    "megatron": Environment("on_cpu.py"),
    "timm": Environment("of_timm.py", VISION),
    "diffusers": Environment(
        "diffusers.models.transformers diffusers.models.unets diffusers.models.autoencoders",
        f"diffusers==0.44.0 {METADATA}",
    ),
    "lightning": Environment("lightning", f"lightning==2.6.6 {LIGHTNING}"),
    "trl": Environment(f"{TRAINER} trl.trainer.sft_trainer", f"trl==1.20.0 {DATASETS}"),
    "torchtitan": Environment(
        "titan_on_cpu.py", f"{TITAN} docstring_parser==0.18.0 typeguard==4.7.0 tiktoken==0.14.0 {DATASETS}"
    ),
    "deepspeed-0.18.5": Environment("deepspeed ds_ranks.py", "deepspeed==0.18.5"),
    "deepspeed-0.18.9": Environment("deepspeed ds_ranks.py", "deepspeed==0.18.9"),
    "diffusers-0.34": Environment("diffusers.models.transformers", f"diffusers==0.34.0 {METADATA} {TRANSFORMERS_4_57}"),
    "lightning-2.0": Environment("pytorch_lightning", f"pytorch-lightning==2.0.5 {LIGHTNING} setuptools==80.9.0"),
    "open_clip": Environment("of_timm.py", f"open_clip_torch==3.2.0 ftfy==6.3.1 wcwidth==0.2.13 {VISION}"),
    "transformers-4.41": transformers_4("4.41.2", "0.19.1", "1.0.1"),
    "transformers-4.46": transformers_4("4.46.1", "0.20.3", "1.0.1"),
    "transformers-4.47": transformers_4("4.47.0", "0.21.4", "1.0.1"),
    "transformers-4.48": transformers_4("4.48.1", "0.21.4", "1.9.0", f"trl==0.13.0 datasets==3.6.0 {ARROW}"),
    "transformers-5.16": Environment(TRAINER, f"transformers==5.16.0 {HUB_1}"),
    "transformers-5.17": Environment(TRAINER, f"transformers==5.17.0 {HUB_1}"),
    "transformers-4.45": transformers_4("4.45.2", "0.20.3", "1.0.1", "peft==0.13.2"),
    "transformers-4.52": transformers_4("4.52.4", "0.21.4", "1.9.0"),
    "transformers-4.53": transformers_4("4.53.3", "0.21.4", "1.9.0"),
    "transformers-4.55": transformers_4("4.55.4", "0.21.4", "1.9.0"),
    "transformers-4.57": transformers_4("4.57.6", "0.22.1", "1.9.0"),
    # The program chooses between two releases, so the server can import neither.
    "transformers-4-and-5": Environment("", TRANSFORMERS_4_57),
}


def installed(pin):
    """The folder that holds this one release. Libraries tell installed code from the user's by its name."""
    folder = CACHE / pin.replace("==", "-") / "site-packages"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            flags = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-build-isolation", "--no-compile"]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *flags, "--target", f"{scratch}/site", pin], check=True
            )
            Path(scratch, "site").rename(folder)
    return str(folder)


@contextlib.contextmanager
def entered(name, real_processes=False):
    """Gives a launcher and the variables for its commands."""
    environment = ENVIRONMENTS[name]
    path = os.pathsep.join(map(installed, environment.pins.split()))
    variables = OFFLINE | {"PYTHONPATH": path, "HF_HOME": str(CACHE / "huggingface")}  # old releases rearrange it
    if real_processes:
        yield launchers.torchrun, os.environ | variables
        return
    imports = environment.imports.split()
    scripts = [PROGRAMS[word] for word in imports if word in PROGRAMS]
    modules = {"CORPUS_IMPORTS": " ".join(word for word in imports if word not in PROGRAMS)}
    with launchers.fork_server(HERE / "preload.py", *scripts, variables=variables | modules) as launcher:
        yield launcher, os.environ | variables
