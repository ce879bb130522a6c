"""JSON over HTTP to one address. `http.client` knows no proxy and follows no redirect."""

import http.client
import json
import os
from typing import Any
from urllib.parse import urlsplit

from ..library import Error

KEY_VARIABLE = "SHARDCHECK_API_KEY"
SECONDS = 300
LARGEST_REPLY = 64 << 20
ADDRESS_HINT = "give the server's own address, such as http://localhost:8080"


class Refused(Error):
    def __init__(self, status: int, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.status = status


class Client:
    def __init__(self, address: str) -> None:
        try:
            url = urlsplit(address.strip() if "://" in address else f"http://{address.strip()}")
            self._host, self._port = url.hostname or "", url.port
        except ValueError as error:
            raise Error(f"the address is not valid: {error}", ADDRESS_HINT) from None
        if url.scheme not in ("http", "https") or not self._host or url.query:
            raise Error("the address is not one of an HTTP server", ADDRESS_HINT)
        self._connection = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._base = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self._shown = f"{url.scheme}://{url.netloc}{self._base}"

    def call(self, path: str, body: Any = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        where = self._shown + path
        try:
            connection = self._connection(self._host, self._port, timeout=SECONDS)
            try:
                data = None if body is None else json.dumps(body)
                connection.request("GET" if body is None else "POST", self._base + path, data, headers)
                reply = connection.getresponse()
                content = reply.read(LARGEST_REPLY + 1)
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise Error(f"no answer from {where}: {error}", f"start the server first, and {ADDRESS_HINT}") from None
        except ValueError:  # its text would show the key
            raise Error(
                f"cannot send a request to {where}", f"look for odd letters there, and in {KEY_VARIABLE}"
            ) from None
        if 300 <= reply.status < 400:
            raise Error(f"{where} redirects elsewhere, and shardcheck follows no redirect", ADDRESS_HINT)
        if reply.status in (401, 403):
            raise Error(f"{where} refuses the request ({reply.status})", f"put the server's key in {KEY_VARIABLE}")
        if reply.status != 200:
            text = " ".join(content[:300].decode(errors="replace").split())
            hint = ADDRESS_HINT if reply.status == 404 else "see the server's log; it may still be loading its model"
            raise Refused(reply.status, f"{where} answers {reply.status}: {text}", hint)
        if len(content) > LARGEST_REPLY:
            raise Error(f"the reply of {where} is over {LARGEST_REPLY >> 20} MB", "use shorter texts")
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise Error(f"the reply of {where} is not JSON, or is cut short", ADDRESS_HINT) from None

    def optional(self, path: str, body: Any = None) -> Any:
        """None where this release has no such page."""
        try:
            return self.call(path, body)
        except Refused as error:
            if error.status not in (404, 405, 501):
                raise
            return None
