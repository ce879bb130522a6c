"""The two programs of `shardcheck server`: `ask.py` records a server's replies, and `score.py` is the reference."""

import os
from collections.abc import Callable
from typing import Any

from ..library import Error
from ..recorder.plan import Plan
from ..recorder.record import report_failure

REPLIES = "replies.json"  # beside the server's record


def run(main: Callable[[Plan], None]) -> None:
    """An `Error` reaches the user as the recording's."""
    plan = Plan.read(os.environ["SHARDCHECK_PLAN"])
    os.environ["HF_HUB_OFFLINE"] = "1"  # only the server may be contacted
    try:
        main(plan)
    except Error as error:
        report_failure(plan, 0, error)


def load(kind: str, model: str, **options: Any) -> Any:
    """`kind` is one of transformers' `Auto` classes."""
    try:
        import transformers
    except ImportError as error:
        raise Error(f"the reference needs transformers: {error}", "name a Python that has it with `--python`") from None
    try:
        return getattr(transformers, kind).from_pretrained(
            model, local_files_only=True, trust_remote_code=False, **options
        )
    except (OSError, ValueError) as error:
        known = os.path.isdir(model)
        reason = str(error).strip().partition("\n")[0] if known else "it is no folder, and is not in the hub's cache"
        hint = "give a Hugging Face folder with weights and a tokenizer; shardcheck downloads nothing"
        raise Error(f"cannot load the model `{model}`: {reason}", hint) from None
