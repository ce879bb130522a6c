"""`score.py MODEL DEVICE FOLDER`: transformers reads the sequences in a server's record, each in one forward."""

import json
import sys
from pathlib import Path

from shardcheck import servers
from shardcheck.library import Error
from shardcheck.recorder.plan import Plan


def main(_: Plan) -> None:
    import torch

    name, device, folder = sys.argv[1:]
    replies = json.loads(Path(folder, servers.REPLIES).read_text())
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[replies["dtype"]]
    model = servers.load("AutoModelForCausalLM", name, torch_dtype=dtype).to(device).eval()
    vocabulary = model.get_input_embeddings().num_embeddings
    if (largest := max(max(sequence["ids"]) for sequence in replies["sequences"])) >= vocabulary:
        raise Error(
            f"the server has another vocabulary: it sampled token {largest}, and the model has {vocabulary}",
            "name the model that the server has loaded",
        )
    for sequence in replies["sequences"]:
        with torch.no_grad():
            logits = model(torch.tensor([sequence["ids"]], device=device), use_cache=False).logits
        if bool(logits.isnan().any()):
            raise Error(f"the model overflows in {replies['dtype']}", "use `--dtype bf16`")


if __name__ == "__main__":
    servers.run(main)
