"""Uploads, held back: the kernel guards only this machine's files. Downloads go on as usual."""

import functools

from ...inject.imports import after_import
from . import hub, s3
from .held import Held


def _hold_file_systems(held: Held, _: object) -> None:
    from . import stores

    stores.hold(held)


def hold(scratch: str) -> None:
    held = Held(scratch)
    after_import("fsspec", functools.partial(_hold_file_systems, held))
    after_import("botocore.client", functools.partial(s3.hold, held))
    after_import("boto3.s3.transfer", s3.stay_in_python)
    after_import("aiobotocore.client", functools.partial(s3.hold_async, held))
    after_import("huggingface_hub.hf_api", hub.hold)
    after_import("huggingface_hub.repocard", hub.hide_cards)
