"""The commands of the README and the tutorial, as written, and the links between all pages."""

import os
import re
import shutil

import pytest

from tests.support.harness.launchers import fork_server

from .tool import ROOT, SHARDCHECK, run, write_launchers

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
EXIT_CODES = {"BUG": 1, "ROUNDING": 0, "": 0}


@pytest.fixture(scope="module")
def with_transformers(tmp_path_factory):
    preload = tmp_path_factory.mktemp("preload") / "preload.py"
    preload.write_text("from transformers import BertForSequenceClassification, Trainer")
    with fork_server(preload) as launcher:
        yield launcher


def without_numbers(text):
    return re.sub(r"\d[\d.e+-]*", "#", text)


@pytest.mark.parametrize(("page", "folder", "reports"), [("README.md", ".", 1), ("docs/tutorial.md", "examples", 2)])
def test_commands_print_what_the_page_shows(with_transformers, tmp_path, page, folder, reports):
    shutil.copytree(ROOT / "examples", "examples")
    write_launchers(tmp_path / "bin", with_transformers)
    path = {"PATH": f"{tmp_path}/bin:{SHARDCHECK.parent}:{os.environ['PATH']}"}
    blocks = BLOCK.findall((ROOT / page).read_text())
    assert sum(bool(shown) for _, shown in blocks) == reports
    for commands, shown in blocks:
        done = run("-ec", commands, program="bash", env=path, cwd=folder)
        assert done.returncode == EXIT_CODES[shown.partition(":")[0]], done.stdout + done.stderr
        for text in re.findall(r"^(?:[A-Z]+:|  (?:seen|source|kind|next) ).*", shown, re.MULTILINE):
            assert without_numbers(text) in without_numbers(done.stdout)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_linked():
    broken, reached = [], {ROOT / "README.md"}
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = target.partition("#")
            file = (page.parent / name).resolve() if name else page
            reached.add(file)
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {target}")
    assert broken == []
    assert [page.name for page in PAGES if page not in reached] == []
