"""`shardcheck server` against a stand-in that answers as each engine does."""

import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.harness.launchers import fork_server

from .conftest import answer_of, shardcheck

MODEL = "LlamaForCausalLM"
PRELOAD = """
import sys
sys.modules["deepspeed"] = None  # it is slow to import, and prints
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
"""


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    (folder / "preload.py").write_text(PRELOAD)
    (folder / "text.txt").write_bytes("\ufeffA small café\r\n\r\nTwo\r\n".encode())
    with fork_server(folder / "preload.py", variables={"HF_HUB_OFFLINE": "1"}) as launcher:
        (folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(launcher(1))} "$@"\n')
        (folder / "python").chmod(0o755)
        command = [*launcher(1), Path(__file__).with_name("stand_in.py"), folder / "model"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                port = int(server.stdout.readline())
                usual = ["server", "--model", "model", "--python", "./python", "--text", "text.txt", "--tokens", "8"]
                yield lambda path, *flags, port=port: shardcheck(folder, *usual, f"127.0.0.1:{port}/{path}", *flags)
            finally:
                server.kill()


@pytest.mark.parametrize(
    ("path", "answer", "words"),
    [
        ("vllm/few/v1", "rounding", "only the top 5 log-probabilities"),
        ("sglang/right", "rounding", "the log-probabilities after 30"),
        ("llamacpp/q4", "setup", "quantised (4.5 bits a weight)"),
        ("llamacpp/rotary", ("rotary_layout", MODEL, 0, 1), "with neighbours paired"),
        ("sglang/shift", ("token_shift", MODEL, 0, 1), "the one before it"),
        ("vllm/top_p", ("renormalised", MODEL, 1, 2), "raw_logprobs"),
    ],
)
def test_the_answer(ask, path, answer, words):
    report = ask(path, *(["--top-p", "0.5"] if "top_p" in path else []))
    assert answer_of(report) == answer, report
    assert words in str(report)


@pytest.mark.parametrize(
    ("path", "flags", "words"),
    [
        ("vllm/none", "", "gives no log-probabilities"),
        ("llamacpp/tokenizer", "", "another tokenizer"),
        ("vllm/cut", "", "another form than expected"),
        ("vllm/moved", "", "follows no redirect"),
        ("ollama/right", "", "calls itself `ollama`"),
        ("vllm/right", "--served-as other", "models are: tiny"),
        ("vllm/right", "--model nobody/nothing", "is not in the hub's cache"),
        ("vllm/right", "--text missing.txt", "missing.txt: cannot read it"),
        ("vllm/right", "--tokens 4096", "the limit is 8192"),
    ],
)
def test_bad_input_names_its_cause(ask, path, flags, words):
    assert words in ask(path, *flags.split())["failure"]["message"]


def test_no_proxy_is_used(ask, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert "no answer from" in ask("", "--timeout", "60", port=closed.getsockname()[1])["failure"]["message"]
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
