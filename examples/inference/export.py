"""Exports a Llama model to ONNX with its cache, and puts its tokenizer beside it."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folder", type=Path)
parser.add_argument("--fault", choices=["rotary"], help="reorder the query and key rows as for another engine")
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation="eager")
layers, heads, size = model.config.num_hidden_layers, model.config.num_key_value_heads, model.config.head_dim
for name, weight in model.named_parameters():
    if args.fault == "rotary" and name.endswith(("q_proj.weight", "k_proj.weight")):
        weight.data = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).reshape(weight.shape)


class WithCache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = model

    def forward(self, ids, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        columns = torch.arange(mask.shape[1])
        opened = (columns <= columns[past[0].shape[2] :, None]) & mask[:, None, None].bool()
        logits = self.lm(ids, torch.where(opened, 0.0, -1e30), positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
inputs, pasts = ["input_ids", "attention_mask", "position_ids"], [f"past_key_values.{part}" for part in parts]
example = [torch.ones(2, width, dtype=torch.int64) for width in (3, 8, 3)]
args.folder.mkdir(parents=True, exist_ok=True)
torch.onnx.export(
    WithCache().eval(),
    (*example, *(torch.zeros(2, heads, 5, size) for _ in parts)),
    args.folder / "model.onnx",
    input_names=inputs + pasts,
    output_names=["logits", *(f"present.{part}" for part in parts)],
    dynamic_axes={name: {0: "batch", 1: f"{name}_width"} for name in inputs}
    | {name: {0: "batch", 2: "past"} for name in pasts},
    dynamo=False,
)
AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)
