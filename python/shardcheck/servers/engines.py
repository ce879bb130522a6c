"""How each server is asked to read a prompt and go on from it, and how it spells its log-probabilities."""

import re
from dataclasses import dataclass, field
from typing import Any

from ..library import Error
from .client import Client, Refused

TOP = 20  # vLLM's default limit
FORCED = 1000  # a bias on a logit
NO_LOG_PROBABILITIES = (
    "the server gives no log-probabilities",
    "turn off speculative decoding and anything else that drops them, and ask the engine itself, not a gateway",
)


@dataclass
class Step:
    """A token, and the log-probabilities that the server gave just before it, by token."""

    token: int
    scores: dict[int, float] = field(default_factory=dict)


class Engine:
    name = ""
    tokenize_keys = ("prompt", "add_special_tokens")

    def __init__(self, client: Client, card: dict[str, Any], top_p: float) -> None:
        self.client, self.card, self.top_p, self.top = client, card, top_p, TOP
        self.dtype, self.dtype_is_known = "bf16", False  # the narrowest that it computes in
        self.quantised: str | None = None

    def tokenize(self, text: str) -> list[int] | None:
        text_key, special_key = self.tokenize_keys
        reply = self.client.optional("/tokenize", {"model": self.card["id"], text_key: text, special_key: False})
        return None if reply is None else list(reply["tokens"])

    def steps(self, prompt: list[int], count: int) -> list[Step]:
        """For each token of the prompt but the first, and for up to `count` that the server samples after it."""
        raise NotImplementedError


class LlamaCpp(Engine):
    name, tokenize_keys = "llama.cpp", ("content", "add_special")

    def __init__(self, client: Client, card: dict[str, Any], top_p: float) -> None:
        super().__init__(client, card, top_p)
        meta = card.get("meta") or {}
        bits = 8 * meta["size"] / meta["n_params"] if meta.get("size") and meta.get("n_params") else 16
        if bits < 15:
            self.quantised = f"{bits:.1f} bits a weight"
        elif bits > 31:
            self.dtype = "fp16"  # its cache, unless told otherwise

    def _complete(self, prompt: list[int], count: int, **options: Any) -> list[Step]:
        sampling = {"temperature": 1, "top_p": self.top_p, "top_k": 0, "min_p": 0, "seed": 0}
        request = {"model": self.card["id"], "prompt": prompt, "n_predict": count, "n_probs": self.top}
        reply = self.client.call("/completion", request | sampling | options | {"return_tokens": True})
        # A token that ends in the middle of a letter has no entry.
        entries, steps = list(reply.get("completion_probabilities") or ()), []
        for token in reply["tokens"]:
            entry = entries.pop(0) if entries and entries[0]["id"] == token else {}
            listed = [entry, *entry["top_logprobs"]] if "logprob" in entry else []
            steps.append(Step(token, {item["id"]: item["logprob"] for item in listed}))
        return steps

    def steps(self, prompt: list[int], count: int) -> list[Step]:
        """It scores no prompt, so each prefix is a request. The bias acts only after the probabilities are read."""
        steps = []
        for length, token in enumerate(prompt[1:], 1):
            reply = self._complete(prompt[:length], 1, logit_bias=[[token, FORCED]], cache_prompt=length > 1)
            steps.append(Step(token, reply[0].scores if reply else {}))
        return steps + self._complete(prompt, count, cache_prompt=False, ignore_eos=True)


class Vllm(Engine):
    name = "vLLM"

    def steps(self, prompt: list[int], count: int) -> list[Step]:
        request = {"model": self.card["id"], "prompt": prompt, "max_tokens": count, "echo": True, "ignore_eos": True}
        sampling = {"temperature": 1, "top_p": self.top_p, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "seed": 0}
        try:
            wanted = {"logprobs": self.top, "return_tokens_as_token_ids": True}
            given = self.client.call("/v1/completions", request | sampling | wanted)["choices"][0].get("logprobs")
        except Refused as error:
            limit = re.search(r"max allowed: (\d+)", error.message)
            if not limit or int(limit[1]) >= self.top:
                raise
            self.top = int(limit[1])
            return self.steps(prompt, count)
        if not given:
            raise Error(*NO_LOG_PROBABILITIES)
        rows = zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True)
        return [
            Step(self._id(token), {self._id(name): value for name, value in ((top or {}) | {token: own}).items()})
            for token, own, top in list(rows)[1:]
        ]

    @staticmethod
    def _id(token: str) -> int:
        if not token.startswith("token_id:"):
            raise Error(
                "the server names its tokens by their text, which does not say which they are",
                "start vLLM with `--return-tokens-as-token-ids`",
            )
        return int(token.removeprefix("token_id:"))


class Sglang(Engine):
    name = "SGLang"

    def __init__(self, client: Client, card: dict[str, Any], top_p: float) -> None:
        super().__init__(client, card, top_p)
        info = client.optional("/server_info") or client.optional("/get_server_info") or {}
        types = {"bfloat16": "bf16", "half": "fp16", "float16": "fp16", "float": "fp32", "float32": "fp32"}
        cache = str(info.get("kv_cache_dtype", "auto"))
        if cache == "auto" and info.get("dtype") in types:
            self.dtype, self.dtype_is_known = types[info["dtype"]], True
        self.quantised = info.get("quantization") or (f"a cache in {cache}" if cache.startswith("fp") else None)

    def steps(self, prompt: list[int], count: int) -> list[Step]:
        sampling = {"temperature": 1, "top_p": self.top_p, "top_k": -1, "max_new_tokens": count, "ignore_eos": True}
        wanted = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": self.top}
        meta = self.client.call("/generate", {"input_ids": prompt, "sampling_params": sampling} | wanted)["meta_info"]
        steps = []
        for part in ("input", "output"):
            if not (own := meta.get(f"{part}_token_logprobs")):
                raise Error(*NO_LOG_PROBABILITIES)
            for entry, top in zip(own, meta.get(f"{part}_top_logprobs") or [None] * len(own), strict=True):
                steps.append(Step(entry[1], {token: value for value, token, *_ in (*(top or ()), entry)}))
        return steps[1:]


ENGINES = {"llamacpp": LlamaCpp, "vllm": Vllm, "sglang": Sglang}


def connect(address: str, served: str | None, top_p: float) -> Engine:
    client = Client(address)
    cards = client.call("/v1/models")["data"]
    chosen = [card for card in cards if served in (None, card["id"])]
    if len(chosen) != 1:
        names = ", ".join(str(card["id"]) for card in cards[:8]) or "none"
        raise Error(f"the server's models are: {names}", "name one of them with `--served-as`")
    if (owner := chosen[0].get("owned_by")) not in ENGINES:
        raise Error(
            f"this server is not vLLM, SGLang or llama.cpp's: it calls itself `{owner}`",
            "give the address of the engine itself, not of a gateway",
        )
    return ENGINES[owner](client, chosen[0], top_p)
