"""Has a server read some texts and go on from them, and records its log-probabilities."""

import argparse
import codecs
import json
import math
from pathlib import Path
from typing import Any

from shardcheck import servers
from shardcheck.library import Error
from shardcheck.recorder.arrays import ArrayRecord
from shardcheck.recorder.plan import Plan
from shardcheck.recorder.tokens import NONE, Arguments, Sequences
from shardcheck.servers import engines

TEXTS = (
    "The harbour froze in January, so the ferry stayed in port and the children walked to school across the ice.",
    "To reverse a list in Python, call its reverse method, or take a slice with a step of -1 to get a copy.",
    "Question: A train covers 150 km in 2 hours. What is its average speed? Answer: We divide the",
)
LARGEST_FILE, MOST_TEXTS, MOST_TOKENS = 1 << 20, 64, 8192


def read_texts(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise Error(f"it is over {LARGEST_FILE >> 20} MB", "a few lines are enough", path)
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror}", "check the path after `--text`", path) from None
    except UnicodeError:
        raise Error("it is not UTF-8", "save it as UTF-8", path) from None
    texts = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not 0 < len(texts) <= MOST_TEXTS:
        raise Error(f"it has {len(texts)} lines of text", f"give from 1 to {MOST_TEXTS} prompts, one a line", path)
    return texts


def check_tokenizer(engine: engines.Engine, tokenizer: Any, text: str, record: ArrayRecord) -> None:
    own, theirs = tokenizer.encode(text, add_special_tokens=False), engine.tokenize(text)
    if theirs is None:
        record.note("the server does not show its tokens for a text, so its tokenizer was not compared")
    elif own != theirs:
        at = next((i for i, (a, b) in enumerate(zip(own, theirs, strict=False)) if a != b), min(len(own), len(theirs)))
        raise Error(
            f"it has another tokenizer than `--model`: from token {at} of {text[:40]!r} on, it has "
            f"{theirs[at : at + 4]} and the model {own[at : at + 4]}",
            "name the model that the server has loaded, or convert its tokenizer again",
        )


def checked(steps: list[engines.Step], prompt: list[int]) -> list[engines.Step]:
    if [step.token for step in steps[: len(prompt) - 1]] != prompt[1:]:
        raise Error("its reply is not about the prompt that it was sent", "see that it adds and cuts no tokens")
    for step in steps:
        step.scores = {token: float(value) for token, value in step.scores.items() if value is not None}
    if not any(step.scores for step in steps):
        raise Error(*engines.NO_LOG_PROBABILITIES)
    sampled = [step for step in steps[len(prompt) - 1 :] if step.scores]
    if not sampled:
        raise Error("it gives no log-probabilities while it decodes", engines.NO_LOG_PROBABILITIES[1])
    if any(step.token not in step.scores for step in sampled):
        raise Error(
            "it gives only the top few log-probabilities, and not those of the tokens that it samples",
            "use a release that gives them, or a smaller `--top-p`",
        )
    return steps


def record_sequence(
    record: ArrayRecord, sequences: Sequences, ids: list[int], steps: list[engines.Step], **at: Any
) -> None:
    """One pass. The token that came next is the first of each row."""
    import numpy as np

    width = max(1 + len(step.scores) for step in steps)
    tokens, scores = np.full((1, len(steps), width), NONE, np.int64), np.zeros((1, len(steps), width))
    for column, step in enumerate(steps):
        order = sorted(step.scores, key=lambda token: token != step.token)
        tokens[0, column, : len(order)], scores[0, column, : len(order)] = order, [step.scores[t] for t in order]
    record.event("pass", {"pass": at["number"], "training": False, "compute": at["dtype"]})
    fields = {"pass": at["number"]}
    places = sequences.add(Arguments([ids], cached=at["cached"]))
    record.array("tokens", fields | {"slot": "places"}, np.array(places, np.int64))
    record.array("tokens", fields | {"slot": "scores", "first": 0}, scores)
    record.array("tokens", fields | {"slot": "ids"}, tokens)


def describe(record: ArrayRecord, engine: engines.Engine, dtype: str | None) -> str:
    record.event("program", {"framework": engine.name})
    record.event("engine", {"opaque": True, "quantised": engine.quantised})
    if not dtype and not engine.dtype_is_known:
        record.note(
            f"{engine.name} does not tell all its types, so the narrowest was taken to be {engine.dtype}; "
            "`--dtype` sets another"
        )
    return dtype or engine.dtype


def ask(plan: Plan, flags: argparse.Namespace) -> None:
    texts = read_texts(flags.text) if flags.text else TEXTS
    engine = engines.connect(flags.address, flags.served_as, flags.top_p)
    tokenizer = servers.load("AutoTokenizer", flags.model)
    prompts = [tokenizer.encode(text) for text in texts]
    if not all(prompts):
        raise Error(f"the tokenizer of `{flags.model}` makes no tokens of a text", "see that the folder has its files")
    if (total := sum(len(prompt) + flags.tokens for prompt in prompts)) > MOST_TOKENS:
        raise Error(f"that makes {total} tokens, and the limit is {MOST_TOKENS}", "use fewer texts or `--tokens`")
    record, sequences, replies = ArrayRecord(plan), Sequences(), []
    record.open(0, 1)
    dtype, most = describe(record, engine, flags.dtype), math.inf
    for text in texts:
        check_tokenizer(engine, tokenizer, text, record)
    for number, prompt in enumerate(prompts):
        steps = checked(engine.steps(prompt, flags.tokens), prompt)
        ids, split = [prompt[0], *(step.token for step in steps)], len(prompt)
        record_sequence(record, sequences, prompt, steps[:split], number=2 * number, dtype=dtype, cached=0)
        decoded = [*steps[split:], engines.Step(NONE)]
        record_sequence(record, sequences, ids[split:], decoded, number=2 * number + 1, dtype=dtype, cached=split)
        replies.append({"ids": ids, "prompt": split, "log_probabilities": [step.scores for step in steps]})
        most = min(most, engine.top, max(len(step.scores) for step in steps))
    record.note(
        f"the server gives only the top {most} log-probabilities and the next token's, so no others were compared"
        if most > 1
        else "the server gives only the next token's log-probability, so no others were compared"
    )
    Path(plan.folder, servers.REPLIES).write_text(json.dumps({"dtype": dtype, "sequences": replies}))
    record.close()


def main(plan: Plan) -> None:
    parser = argparse.ArgumentParser()
    for name in ("address", "model", "text", "served-as", "dtype"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--top-p", type=float)
    try:
        ask(plan, parser.parse_args())
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Error(
            f"its reply has another form than expected ({type(error).__name__}: {error})",
            "docs/servers.md lists what is asked of each server",
        ) from error


if __name__ == "__main__":
    servers.run(main)
