import contextlib

from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

with contextlib.suppress(ImportError):
    import lightning  # noqa: F401
