"""boto3, and all else that is built on botocore: each request that would change a bucket is answered here."""

import io
import os
import shutil
from typing import Any

from .held import Held, note

SERVICES = {"s3", "cloudwatch"}
READS = ("Get", "Head", "List", "Select", "Describe", "CreateSession")
ETAG = {"ETag": '"0"'}
DONE = {
    **ETAG,
    "ResponseMetadata": {"HTTPStatusCode": 200, "HTTPHeaders": {}},
    "UploadId": "0",
    "CopyObjectResult": ETAG,
    "CopyPartResult": ETAG,
    "Deleted": [],
}


def _address(request: dict[str, Any], key: str | None = None) -> str:
    return f"s3://{request.get('Bucket')}/{key or request.get('Key', '')}"


def _is_write(client: Any, operation: str) -> bool:
    return client.meta.service_model.service_name in SERVICES and not operation.startswith(READS)


def _store(body: Any, file: Any) -> None:
    with file:
        if hasattr(body, "read"):
            shutil.copyfileobj(body, file)
        else:
            file.write(body.encode() if isinstance(body, str) else body)


def _write(held: Held, operation: str, request: dict[str, Any]) -> dict[str, Any]:
    address = _address(request)
    part = f"{held.path(address)}.part"
    if operation in ("PutObject", "CreateMultipartUpload"):
        _store(request.get("Body", b""), held.create(address))
    elif operation == "UploadPart":
        _store(request["Body"], open(f"{part}{request['PartNumber']}", "wb"))  # noqa: SIM115
    elif operation == "CompleteMultipartUpload":
        for entry in request.get("MultipartUpload", {}).get("Parts", ()):
            if os.path.exists(path := f"{part}{entry['PartNumber']}"):  # a copied part is not
                with open(path, "rb") as file:
                    _store(file, held.create(address, "ab"))
                os.unlink(path)
    elif operation in ("DeleteObject", "DeleteObjects"):
        for entry in request.get("Delete", {}).get("Objects", [request]):
            held.remove(_address(request, entry["Key"]))
    else:
        note(address if "Bucket" in request else f"AWS {operation}")
    return dict(DONE)


def _read(path: str, operation: str, request: dict[str, Any]) -> dict[str, Any]:
    from botocore.response import StreamingBody

    size = os.path.getsize(path)
    if operation == "HeadObject":
        return DONE | {"ContentLength": size}
    first, _, last = request.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
    start, end = (int(first), min(int(last or size) + 1, size)) if first else (max(size - int(last), 0), size)
    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(end - start)
    extent = {"ContentLength": len(data), "ContentRange": f"bytes {start}-{end - 1}/{size}"}
    return DONE | extent | {"Body": StreamingBody(io.BytesIO(data), len(data))}


def hold(held: Held, module: Any) -> None:
    call = module.BaseClient._make_api_call

    def answer(client: Any, operation: str, request: dict[str, Any]) -> Any:
        if _is_write(client, operation):
            return _write(held, operation, request)
        if operation in ("GetObject", "HeadObject") and held.has(_address(request)):
            return _read(held.path(_address(request)), operation, request)
        return call(client, operation, request)

    module.BaseClient._make_api_call = answer


def hold_async(held: Held, module: Any) -> None:
    call = module.AioBaseClient._make_api_call

    async def answer(client: Any, operation: str, request: dict[str, Any]) -> Any:
        if _is_write(client, operation):
            return _write(held, operation, request)
        return await call(client, operation, request)

    module.AioBaseClient._make_api_call = answer


def stay_in_python(transfer: Any) -> None:
    """On large EC2 machines boto3 hands transfers to a native client."""
    transfer._should_use_crt = lambda _: False
