"""A steered run publishes nothing. The real clients talk to a server of ours on loopback, and to no other."""

import http.server
import importlib.util
import json
import sys
import threading
from pathlib import Path

import pytest

from .tool import line, need, run, start, wait_until

OBJECT = b"the user's"


class Store(http.server.BaseHTTPRequestHandler):
    """Holds one object, `real`, and notes every request that is no read."""

    def answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if "list-type" in query:
            self.answer(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        elif path.endswith("/o"):
            self.answer(200, b"{}")
        elif not path.endswith("/real"):
            self.answer(404)
        elif path.startswith("/storage/"):
            self.answer(200, json.dumps({"name": "real", "bucket": "bucket", "size": len(OBJECT)}).encode())
        else:
            self.answer(200, OBJECT)

    def do_PUT(self):
        if "Expect" not in self.headers:  # which waits for our answer before it sends the body
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "validate-yaml" in self.path:
            return self.answer(200, b"{}")
        self.server.writes.append(self.path)
        return self.answer(403)

    do_HEAD, do_POST, do_DELETE, do_PATCH = do_GET, do_PUT, do_PUT, do_PUT

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as store:
        store.writes, address = [], f"http://127.0.0.1:{store.server_port}"
        variables = dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT", "STORE"), address)
        variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"), "none")
        variables |= dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "HF_HUB_DISABLE_TELEMETRY"), "true")
        variables |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
        variables |= {"AWS_DEFAULT_REGION": "us-east-1", "HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hf")}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        yield store
        store.shutdown()


BOTO3 = """
import boto3, io, os
s3 = boto3.client("s3", endpoint_url=os.environ["STORE"])
assert s3.get_object(Bucket="bucket", Key="real")["Body"].read() == b"the user's"
s3.put_object(Bucket="bucket", Key="small", Body=b"false")
large, back = os.urandom(20 << 20), io.BytesIO()
s3.upload_fileobj(io.BytesIO(large), "bucket", "large")
s3.download_fileobj("bucket", "large", back)
assert back.getvalue() == large
s3.copy_object(Bucket="bucket", Key="best", CopySource="bucket/small")
s3.delete_objects(Bucket="bucket", Delete={"Objects": [{"Key": "real"}]})
"""
FSSPEC = """
import fsspec, os, pickle
fs, _ = fsspec.core.url_to_fs("{0}://bucket/real", endpoint_url=os.environ["STORE"], **{1})
assert fs.cat("{0}://bucket/real") == b"the user's"
with fs.open("{0}://bucket/run/draft", "wb") as file: file.write(b"false")
with fs.transaction, fs.open("bucket/run/notes", "w") as file: file.write("text")
fs.makedirs("bucket/run/step1", exist_ok=True)
fs.mv("bucket/run/draft", "bucket/run/step1/last.pt")
fs.put(fsspec.__file__, "bucket/run/code.py")
fs = pickle.loads(pickle.dumps(fs))
assert fs.find("bucket/run") == ["bucket/run/code.py", "bucket/run/notes", "bucket/run/step1/last.pt"]
assert fs.cat("bucket/run/step1/last.pt") == b"false"
fs.rm("bucket/real")
assert not fs.exists("bucket/real")
"""
HUB = """
import huggingface_hub as hub, os
os.mkdir("model"); open("model/weights", "w").write("false")
repository = hub.create_repo("me/model", exist_ok=True).repo_id
assert repository == "me/model"
try: hub.ModelCard.load(repository)
except hub.utils.EntryNotFoundError: hub.ModelCard("card").push_to_hub(repository)
assert hub.HfApi().upload_folder(repo_id=repository, folder_path="model", run_as_future=True).result().oid
hub.upload_file(path_or_fileobj=b"false", path_in_repo="weights", repo_id=repository)
hub.create_tag(repository, tag="best")
hub.delete_repo(repository)
"""
CLIENTS = {
    "boto3": (BOTO3, "s3://bucket/small"),
    "s3fs": (FSSPEC.format("s3", {}), "s3://bucket/run/draft"),
    "gcsfs": (FSSPEC.format("gs", {"token": "anon", "project": "none"}), "://bucket/run/draft"),
    "huggingface_hub": (HUB, "hf://me/model"),
}


def steered(*words):
    return run("record", "-o", "out", "--steer", *words)


@pytest.mark.parametrize("client", CLIENTS)
def test_uploads_are_held_back_and_the_program_goes_on(server, client):
    need(importlib.util.find_spec(client), client)
    code, address = CLIENTS[client]
    command = ("--", sys.executable, "-c", code + "print('went on')")
    done = steered(*command)
    assert (done.stdout, server.writes) == ("went on\n", []) and f"{address}`" in done.stderr, done.stderr
    with start("record", "-o", "out", "--steer", "--no-guard", *command) as unguarded:
        try:
            wait_until(lambda: server.writes)
        finally:
            unguarded.terminate()


def test_a_model_and_a_sharded_checkpoint_stay_here(server, tiny):
    need(importlib.util.find_spec("s3fs"), "s3fs")
    save = """
import torch.distributed.checkpoint as dcp, transformers
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
where = {"path": "s3://bucket/step1", "endpoint_url": os.environ["STORE"]}
dcp.save({"w": torch.ones(4)}, storage_writer=FsspecWriter(**where), no_dist=True)
dcp.load(state := {"w": torch.zeros(4)}, storage_reader=FsspecReader(**where), no_dist=True)
assert state["w"].all()
transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8)).push_to_hub("model")
"""
    done = steered("--", tiny("--before", save))
    assert (done.returncode, server.writes) == (0, []) and "s3://bucket/step1" in done.stderr, done.stderr


def test_clearml_does_not_ask_for_updates():
    """A stand-in with ClearML's names, since the real one's address cannot be changed."""
    Path("clearml/utilities").mkdir(parents=True)
    Path("clearml/__init__.py").write_text("class Task:\n def set_offline(_): pass")
    check = "class CheckPackageUpdates:\n def check_new_package_available(only_once): return 'asked'"
    Path("clearml/utilities/check_updates.py").write_text(check)
    code = "from clearml.utilities.check_updates import *; print(CheckPackageUpdates.check_new_package_available(True))"
    assert steered("--", line(sys.executable, "-c", code)).stdout == "None\n"
    assert steered("--no-guard", "--", line(sys.executable, "-c", code)).stdout == "asked\n"
