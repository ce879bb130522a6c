"""Trains a deep transformers model for a few steps. Flags choose kernels and layouts, and plant faults."""

import argparse
import dataclasses
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

for unused in ("sklearn", "scipy", "torchvision", "torchaudio", "torchao", "deepspeed"):
    sys.modules[unused] = None  # type: ignore[assignment]  # transformers would import them, which slows each launch

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import transformers  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # noqa: E402
from transformers.integrations.sdpa_attention import sdpa_attention_forward  # noqa: E402

RANDOM = ("llama", "qwen3", "olmo2", "gpt2", "gpt_neox", "mixtral", "bert")
PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2-trained": "openai-community/gpt2",
    "bert-trained": "google-bert/bert-base-uncased",
}
FAULTS = ("future-token", "key-position", "softmax-scale")
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
STEPS, VOCABULARY = 6, 2048


def parse() -> argparse.Namespace:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", default="llama", choices=[*RANDOM, *PRETRAINED])
    flags.add_argument("--layers", type=int, default=22)
    flags.add_argument("--width", type=int, default=128)
    flags.add_argument("--length", type=int, default=128, help="of each of the 2 rows")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--type", default="bf16", choices=["bf16", "autocast", "fp16", "fp32"])
    flags.add_argument("--fp8", choices=["tensorwise", "rowwise"], help="torchao's recipe for the layers' products")
    flags.add_argument("--quick-products", action="store_true", help="for a CPU without bf16 instructions")
    flags.add_argument("--eager", action="store_true", help="attention by plain products")
    flags.add_argument("--accumulate", action="store_true", help="one row at a time")
    flags.add_argument("--recompute", action="store_true")
    flags.add_argument("--compile", action="store_true", help="each layer by itself")
    flags.add_argument("--layout", default="ddp", choices=["ddp", "fsdp", "tp"], help="on two ranks")
    flags.add_argument("--fault", choices=FAULTS, help="in the middle layer")
    flags.add_argument("--scale", type=float, help="a factor on the middle layer's last matrix's gradient")
    return flags.parse_args()


def build(args: argparse.Namespace) -> Any:
    kind = transformers.AutoModelForMaskedLM if "bert" in args.model else transformers.AutoModelForCausalLM
    attention = "eager" if args.eager else "sdpa"
    if args.model in PRETRAINED:
        return kind.from_pretrained(PRETRAINED[args.model], attn_implementation=attention, dtype=torch.float32)
    heads = max(args.width // 64, 4)
    config = transformers.AutoConfig.for_model(
        args.model,
        num_hidden_layers=args.layers,
        hidden_size=args.width,
        intermediate_size=args.width * 11 // 4,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        head_dim=args.width // heads,
        vocab_size=VOCABULARY,
        initializer_range=0.02 * (2048 / args.width) ** 0.5,  # each layer has the gain of a wide model's
        **({"num_local_experts": 4} if args.model == "mixtral" else {}),
    )
    return kind.from_config(config, attn_implementation=attention)


def layers_of(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def convert_to_fp8(recipe: str, model: nn.Module, device: str) -> None:
    del sys.modules["torchao"]
    float8 = importlib.import_module("torchao.float8")
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=device == "cpu")
    float8.convert_to_float8_training(layers_of(model), config=config)


def multiply_in_fp32(library: torch.library.Library) -> None:
    """A product is summed in fp32 and rounded once, as on a GPU. PyTorch's own bf16 loops take ten times as long."""

    def product(name: str, *operands: Tensor, **factors: float) -> Tensor:
        wide = [operand.float() for operand in operands]
        return getattr(torch.ops.aten, name).out(*wide, **factors, out=wide[0].new_empty(0)).to(operands[0].dtype)

    for name in ("mm", "addmm", "bmm"):
        library.impl(name, functools.partial(product, name), "CPU")


def plant(args: argparse.Namespace, model: Any) -> None:
    layers = layers_of(model)
    middle = layers[len(layers) // 2]

    def attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
        fault = args.fault if module in middle.modules() else None
        if fault == "future-token":
            mask = torch.ones(args.length, args.length, dtype=torch.bool, device=q.device).tril(1)[None, None]
        if fault == "key-position":
            angle, (first, second) = model.model.rotary_emb.inv_freq.repeat(2), k.chunk(2, -1)
            k = (k * angle.cos() + torch.cat((-second, first), -1) * angle.sin()).to(k.dtype)
        if fault == "softmax-scale":
            options["scaling"] *= 1.1
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    if args.fault:
        transformers.AttentionInterface.register("planted", attention)
        model.config._attn_implementation = "planted"
    if args.scale:
        [weight for weight in middle.parameters() if weight.dim() == 2][-1].register_hook(lambda g: g * args.scale)


def spread(args: argparse.Namespace, model: Any, device: str) -> nn.Module:
    if device == "cuda":  # all ranks are on one GPU, which NCCL allows only if they seem to be on separate hosts
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if args.layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = dist.device_mesh.init_device_mesh(device, (2,))
    columns, rows = ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]
    if args.layout == "tp" and model.config.num_key_value_heads % 2 == 0:
        columns, rows = columns + [f"self_attn.{part}_proj" for part in "qkv"], [*rows, "self_attn.o_proj"]
    for layer in layers_of(model):
        if args.layout == "fsdp":
            fully_shard(layer, mesh=mesh)
        else:
            plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
            parallelize_module(layer, mesh, plan)
    return fully_shard(model, mesh=mesh) if args.layout == "fsdp" else model


def batches(args: argparse.Namespace) -> Tensor:
    """Real text for a trained model; else tokens as uneven as words are."""
    count = STEPS * 2 * args.length
    if args.model not in PRETRAINED:
        return torch.multinomial(1 / torch.arange(2, VOCABULARY + 2.0), count, True).view(STEPS, 2, -1)
    text = transformers.AutoTokenizer.from_pretrained(PRETRAINED[args.model])(TEXT.read_text()).input_ids
    return torch.tensor(text)[(torch.arange(count) + 301 * args.seed) % len(text)].view(STEPS, 2, -1)


def main() -> None:
    args, device = parse(), "cuda" if torch.cuda.is_available() else "cpu"
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    kernels = torch.library.Library("aten", "IMPL")
    if args.quick_products:
        multiply_in_fp32(kernels)
    torch.manual_seed(args.seed)
    data = batches(args).to(device)
    with torch.device(device):
        model = build(args).train()
    model.config.use_cache = False
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    for weight in model.parameters():
        weight.data = weight.data.to(torch.bfloat16 if args.type == "bf16" else torch.float32)
    if args.fp8:
        convert_to_fp8(args.fp8, model, device)
    plant(args, model)
    if args.recompute:
        model.gradient_checkpointing_enable()
    for layer in layers_of(model) if args.compile else ():
        layer.compile(backend="inductor" if device == "cuda" else "aot_eager")
    called = spread(args, model, device) if world > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=args.type == "fp16")
    narrow = torch.float16 if args.type == "fp16" else torch.bfloat16
    for rows in data:
        parts = (rows if args.layout == "tp" else rows.chunk(world)[rank]).chunk(1 + args.accumulate)
        for part in parts:
            with torch.autocast(device, narrow, enabled=args.type in ("autocast", "fp16")):
                loss = called(input_ids=part, labels=part).loss
            scaler.scale(loss / len(parts)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
else:  # a fork server imports the architectures once
    for name in RANDOM:
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
