"""The Hugging Face Hub. Every `push_to_hub` and `hf://` path ends in a method of `HfApi`."""

import functools
import inspect
import sys
from typing import Any

from .held import note

COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_folder")
_VERBS = "create delete upload preupload update add move copy duplicate merge batch sync super_squash permanently"
WRITES = tuple(f"{verb}_" for verb in _VERBS.split())

_created: set[str] = set()


def _answer(module: Any, name: str, endpoint: str, repository: str) -> Any:
    address = f"{endpoint}/{repository if '/' in repository else f'held-back/{repository}'}"
    if name == "create_repo":
        created = module.RepoUrl(address, endpoint=endpoint)
        _created.add(created.repo_id)
        return created
    if not name.startswith(COMMITS):
        return None
    where = {"_endpoint": endpoint} if "_endpoint" in module.CommitInfo.__dataclass_fields__ else {}
    commit = "0" * 40
    return module.CommitInfo(
        commit_url=f"{address}/commit/{commit}", commit_message="", commit_description="", oid=commit, **where
    )


def _held(module: Any, name: str, original: Any) -> Any:
    @functools.wraps(original)
    def method(api: Any, *args: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(api, *args, **options).arguments
        repository = str(given.get("repo_id") or given.get("bucket_id") or name)
        note(f"hf://{repository}")
        answer = functools.partial(_answer, module, name, api.endpoint, repository)
        return api.run_as_future(answer) if given.get("run_as_future") else answer()

    return method


def hold(module: Any) -> None:
    package = [loaded for name, loaded in list(sys.modules.items()) if name.partition(".")[0] == "huggingface_hub"]
    for name, original in list(vars(module.HfApi).items()):
        if not name.startswith(WRITES):
            continue
        setattr(module.HfApi, name, _held(module, name, original))
        for loaded in package:  # its functions are methods of one instance, which were bound before
            if getattr(function := vars(loaded).get(name), "__func__", None) is original:
                setattr(loaded, name, getattr(function.__self__, name))  # type: ignore[union-attr]


def hide_cards(module: Any) -> None:
    """`push_to_hub` looks for a card in the repository that it believes it has made."""
    load = module.RepoCard.load.__func__

    def load_unless_created(kind: type, repo_id_or_path: Any, *args: Any, **options: Any) -> Any:
        from huggingface_hub.utils import EntryNotFoundError

        if repo_id_or_path in _created:
            raise EntryNotFoundError(f"{repo_id_or_path} has no card yet")
        return load(kind, repo_id_or_path, *args, **options)

    module.RepoCard.load = classmethod(load_unless_created)  # type: ignore[arg-type]
