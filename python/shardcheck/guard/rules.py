"""Where a steered program may write, as src/launch/guard/rules.h defines it."""

import os

from ..inject import signs

# Users keep their own files in /dev/shm too, beside the memory that processes share.
SHARED_MEMORY = tuple(f"/dev/shm/{name}" for name in ("torch_", "psm_", "sem.", "nccl-", "pym-", "plasma"))


class Rules:
    def __init__(self) -> None:
        with open(signs.path("guard"), "rb") as file:
            _, self.scratch, self.layers, _, *folders = map(os.fsdecode, file.read().split(b"\0")[:-1])
        self.temporary = folders[0]
        self.writable = tuple(os.path.join(folder, "") for folder in folders if folder != "/dev")

    def allows(self, path: str) -> bool:
        """`path` is absolute and free of links."""
        path += "/"
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        return is_device or path.startswith(SHARED_MEMORY) or path.startswith(self.writable)
