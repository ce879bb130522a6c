"""`stand_in.py FOLDER`: saves a tiny Llama there, serves it with transformers' cached decoding, and prints the port.

An address is `/ENGINE/FAULT`. The replies have the form that each engine's source gives them. The real llama.cpp is
in bench/ports.
"""

import copy
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

torch.manual_seed(0)
letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(sys.argv[1])
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, initializer_range=0.2, **sizes)).eval()
model.save_pretrained(sys.argv[1])
permuted = copy.deepcopy(model)
for name, weight in permuted.named_parameters():
    if "q_proj" in name or "k_proj" in name:
        weight.data = weight.view(2, 8, 2, 32).transpose(1, 2).reshape(32, 32)


@torch.no_grad()
def steps(prompt, count, top, top_p, fault, forced=None):
    """For every token but the first: its id, its log-probability, and the top ones'."""
    served = permuted if fault == "rotary" else model
    result, ids = served(torch.tensor([prompt])), list(prompt)
    rows = list(result.logits[0, :-1].log_softmax(-1))
    for _ in range(count):
        row = result.logits[0, -1].log_softmax(-1)
        ordered = row.sort(descending=True).values
        cut = row.masked_fill(row < ordered[(ordered.exp().cumsum(0) < top_p).sum()], -torch.inf).log_softmax(-1)
        rows.append(cut.clamp(min=-9999) if fault == "top_p" else row)
        ids.append(int(torch.multinomial(cut.exp(), 1)) if forced is None else forced)
        result = served(torch.tensor([ids[-1:]]), past_key_values=result.past_key_values)
    own = [float(row[token]) for row, token in zip(rows, ids[1:], strict=True)]
    own = [own[0], *own[:-1]] if fault == "shift" else own
    tops = [dict(zip(row.topk(top).indices.tolist(), row.topk(top).values.tolist(), strict=True)) for row in rows]
    return list(zip(ids[1:], own, tops, strict=True))


def vllm(body, fault):
    if fault == "few" and body["logprobs"] > 5:
        return 400, {"error": {"message": "Requested sample logprobs of 20, which is greater than max allowed: 5"}}
    given = steps(body["prompt"], body["max_tokens"], body["logprobs"], body["top_p"], fault)
    logprobs = {
        "tokens": [f"token_id:{token}" for token in (body["prompt"][0], *(step[0] for step in given))],
        "token_logprobs": [None, *(step[1] for step in given)],
        "top_logprobs": [None, *({f"token_id:{token}": value for token, value in step[2].items()} for step in given)],
    }
    return 200, {"choices": [{"logprobs": None if fault == "none" else logprobs}]}


def sglang(body, fault):
    prompt, sampling = body["input_ids"], body["sampling_params"]
    given = steps(prompt, sampling["max_new_tokens"], body["top_logprobs_num"], sampling["top_p"], fault)
    own = [[None, prompt[0], None], *([value, token, None] for token, value, _ in given)]
    tops = [None, *([[value, token, None] for token, value in step[2].items()] for step in given)]
    meta = {"input_token_logprobs": own[: len(prompt)], "output_token_logprobs": own[len(prompt) :]}
    return 200, {
        "meta_info": meta | {"input_top_logprobs": tops[: len(prompt)], "output_top_logprobs": tops[len(prompt) :]}
    }


def llamacpp(body, fault):
    forced = body.get("logit_bias", [[None]])[0][0]
    given = steps(body["prompt"], body["n_predict"], body["n_probs"], body["top_p"], fault, forced)[
        -body["n_predict"] :
    ]
    entries = [
        {"id": token, "logprob": own, "top_logprobs": [{"id": i, "logprob": value} for i, value in top.items()]}
        for token, own, top in given
    ]
    return 200, {"tokens": [step[0] for step in given], "completion_probabilities": entries}


def answer(path, body):
    engine, fault, page = path[1:].split("/", 2)
    if fault == "moved":
        return 307, {}
    if page == "v1/models":
        meta = {"n_params": 100, "size": 56 if fault == "q4" else 400}
        return 200, {"data": [{"id": "tiny", "owned_by": engine, "meta": meta}]}
    if page == "tokenize":
        ids = letters.encode(body["content" if engine == "llamacpp" else "prompt"]).ids
        return 200, {"tokens": [token + (fault == "tokenizer") for token in ids]}
    if page == "server_info":
        return 200, {"dtype": "float32", "kv_cache_dtype": "auto", "quantization": None}
    if fault == "cut":
        return 200, {"choices": []}
    return {"v1/completions": vllm, "generate": sglang, "completion": llamacpp}[page](body, fault)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self, body=None):
        status, reply = answer(self.path, body)
        self.send_response(status)
        self.send_header("Location", self.path.replace("moved", "right"))
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_POST(self):
        self.do_GET(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        pass


with HTTPServer(("127.0.0.1", 0), Handler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
