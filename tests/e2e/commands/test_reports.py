"""Each form of a report, read back by an independent parser. Users' text must stay text in all of them."""

import os
import pty
import re
import shutil
import subprocess
import xml.etree.ElementTree as ET
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from safetensors.numpy import save_file

from .tool import ENGINE, ENGINE_FAULTY, ENGINE_TP2, SHARDCHECK, failure, line, need, report, run, succeed

HOSTILE = [
    "</title></svg><script>alert(1)</script><img src=x onerror=alert(1)>",
    '"\' onload="x]]>&amp;\uffff',
    "`` [link](http://example.invalid) ![i](x) **b** | www.example.invalid `\n# heading\n- item",
    "\x1b[2J\x1b]0;title\x07\r\x9b31m%s%n",
]
PAGE_TAGS = "html head meta title style body main section header div span h1 h2 dl dt dd code b p a ul li footer pre"
PAGE_TAGS += " figure figcaption svg path text circle rect details summary table tr th td mark i"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def assert_inert(html):
    page = Page(html)
    assert set(page.tags) <= set(PAGE_TAGS.split())
    assert not [name for name, value in page.attributes if name.startswith("on") or name == "src"]
    assert all(value.startswith("#") for name, value in page.attributes if name == "href")
    return page


def differing_files(names):
    save_file({name: np.ones((4, 4), np.float32) for name in names}, "ref")
    save_file({name: np.full((4, 4), 1 + (i % 7 == 0), np.float32) for i, name in enumerate(names)}, "test")
    return "compare", "ref", "test"


@pytest.mark.parametrize("text", HOSTILE, ids=["html", "attribute", "markdown", "terminal"])
@pytest.mark.parametrize("source", ["tensor", "command", "output"])
def test_users_text_stays_text(text, source):
    words = {
        "tensor": lambda: differing_files([text, text + "2"]),
        "command": lambda: ("check", "--ref", ENGINE, "--test", f"{line(':', text)}; {ENGINE_FAULTY}"),
        "output": lambda: ("check", "--ref", f"{line('echo', text)}; exit 1", "--test", ENGINE),
    }[source]()
    done = run(*words, "--markdown", "--html", "page.html", "--junit", "junit.xml")
    assert done.returncode == (2 if source == "output" else 1), done.stderr
    plain = run(*words, text=False, errors=None)
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", (plain.stdout + plain.stderr).decode())

    page = assert_inert(Path("page.html").read_text())
    (case,) = ET.parse("junit.xml").iter("testcase")
    rendered = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(done.stdout))
    assert set(rendered.tags) <= {"h3", "ul", "li", "strong", "code", "pre"} and rendered.tags.count("h3") == 1
    assert [child.tag for child in case] == ["error" if source == "output" else "failure"]
    if text == HOSTILE[0]:
        assert text in page.text and text in rendered.text and text in case.get("name") + case[0].text
    if source == "tensor":
        assert report(*words)["findings"][0]["tensor"] == text


def test_junit_has_a_case_for_each_test_and_only_rounding_passes():
    run("check", "--ref", ENGINE, "--test", ENGINE_TP2, "--test", ENGINE_FAULTY, "--junit", "reports/junit.xml")
    suite = ET.parse("reports/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert [(case.get("name"), case[0].tag) for case in suite] == [
        (ENGINE_TP2, "system-out"),
        (ENGINE_FAULTY, "failure"),
    ]


def test_a_report_that_cannot_be_written_fails_before_any_launch():
    Path("file").touch()
    assert "cannot write" in failure("check", "--ref", ENGINE, "--test", ENGINE, "--html", "file/page.html")["message"]
    assert os.listdir() == ["file"]
    assert "replace an input" in failure(*differing_files(["a"]), "--html", "./ref")["message"]


def test_a_page_of_ten_thousand_tensors_stays_small_and_loses_no_fault():
    save_file({f"t{i:05}": np.ones(2, np.float32) for i in range(10_000)}, "ref")
    save_file({f"t{i:05}": np.full(2, 1 + (i == 7777), np.float32) for i in range(10_000)}, "test")
    run("compare", "ref", "test", "--html", "page.html")
    html = Path("page.html").read_text()
    assert len(html) < 100_000 and len(assert_inert(html).tags) < 1500
    assert re.findall(r'class="over"[^>]*><title>(\w+)', html) == ["t07777"]
    assert re.findall(r'class="name wide"[^>]*>(\w+)', html) == ["t07777"]


MEASURE = """<script>
const luminance = colour => colour.match(/[0-9]+/g).slice(0, 3).reduce((sum, part) => sum + part / 765, 0);
const body = getComputedStyle(document.body), heading = document.querySelector("h1").getBoundingClientRect();
const drawn = selector =>
    [...document.querySelectorAll(selector)].filter(e => e.getBBox().width + e.getBBox().height > 0);
document.title = [luminance(body.backgroundColor) > 0.5 ? "light" : "dark",
    luminance(body.color) > 0.5 ? "light" : "dark",
    heading.bottom < 300, document.documentElement.scrollWidth <= innerWidth,
    ...[".band", ".over", ".cells"].map(selector => drawn(selector).length > 0)].join(" ");
</script>"""


@pytest.mark.parametrize(("scheme", "colours"), [(1, "light dark"), (0, "dark light")], ids=["light", "dark"])
def test_the_page_renders_in_chromium(tmp_path, scheme, colours):
    browser = need(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    run("check", "--ref", ENGINE, "--test", ENGINE_FAULTY, "--html", "page.html")
    html = Path("page.html").read_text()
    assert_inert(html)
    assert html.count("default-src 'none'") == 1
    Path("measured.html").write_text(html.replace("default-src 'none'", "") + MEASURE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    flags += [f"--blink-settings=preferredColorScheme={scheme}", "--window-size=700,900", "--dump-dom"]
    dom = succeed(*flags, (tmp_path / "measured.html").as_uri(), program=browser).stdout
    assert re.search("<title>(.*?)</title>", dom)[1] == colours + " true" * 5


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)])
def test_colour_is_for_terminals_that_want_it(variables, coloured):
    ours, theirs = pty.openpty()
    subprocess.run([SHARDCHECK, *differing_files(["a"])], stdout=theirs, env={"TERM": "xterm"} | variables, check=False)
    shown = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"BUG" in shown and (b"\x1b[" in shown) == coloured


def test_the_experiments_page_has_the_reports_figures():
    flags = ("--only", "minimal_single_layer", "--html", "page.html", "--", "--vocab-size", 1100)
    document = report("experiments", *flags)
    text = assert_inert(Path("page.html").read_text()).text
    result = document["experiments"]["minimal_single_layer"]
    assert document["conclusions"][0].replace("`", "") in text
    assert f"{result['tp_final']:.5f}" in text and f"{result['causes']['vocab_padding']:+.2e}" in text
