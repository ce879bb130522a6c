"""What the program has uploaded or removed, kept in the scratch folder so that all ranks can read it back."""

import contextlib
import hashlib
import os
from typing import IO

from ...inject import signs


def note(address: str) -> None:
    """For the report."""
    signs.add("uploads", address)


class Held:
    """An address is `protocol://bucket/key`. Each has a file `HASH` with its bytes, or none if it was removed, and a
    file `HASH.address`."""

    def __init__(self, scratch: str) -> None:
        self._folder = os.path.join(scratch, "uploads")

    def path(self, address: str) -> str:
        return os.path.join(self._folder, hashlib.sha256(os.fsencode(address)).hexdigest())

    def _claim(self, address: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(self.path(address) + ".address", "xb") as file:
            file.write(os.fsencode(address))
            note(address)

    def create(self, address: str, mode: str = "wb") -> IO[bytes]:
        self._claim(address)
        return open(self.path(address), mode)

    def remove(self, address: str) -> None:
        self._claim(address)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(address))

    def has(self, address: str) -> bool:
        return os.path.exists(self.path(address))

    def covers(self, address: str) -> bool:
        """Whether the real object is hidden."""
        return os.path.exists(self.path(address) + ".address")

    def below(self, prefix: str) -> list[str]:
        """The addresses with this beginning that have bytes here."""
        addresses = []
        for name in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
            if name.endswith(".address"):
                with open(os.path.join(self._folder, name), "rb") as file:
                    addresses.append(os.fsdecode(file.read()))
        return sorted(address for address in addresses if address.startswith(prefix) and self.has(address))
