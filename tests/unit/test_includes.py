"""Includes between the folders of src/ go one way."""

import re
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "src"

# A folder may also use whatever these may use. Each names only folders above it, so there is no circle.
MAY_USE = {
    "base": [],
    "tensor": ["base"],
    "trace": ["tensor"],
    "align": [],  # the table of limits
    "align/weights": ["align", "trace"],
    "align/activations": ["align/weights"],
    "record": ["align/weights"],
    "verdict": ["base"],
    "judge": ["align/activations", "verdict"],
    "judge/checks": ["judge"],
    "checkpoint": ["trace"],
    "judge/bare": ["judge", "checkpoint"],
    "diagnose": ["judge"],
    "logs/formats": ["verdict"],  # a known setting names its kind
    "logs/judge": ["logs/formats"],
    "report": ["logs/formats", "trace"],
    "launch/guard": ["base"],
    "launch/preload": ["launch/guard"],
    "launch": ["launch/guard", "report"],
    "audit": ["diagnose"],
    "check": ["audit", "judge/checks", "judge/bare", "diagnose", "launch"],
    "lab/engine/kernels": ["tensor"],
    "lab/engine": ["lab/engine/kernels", "record"],
    "lab/experiments": ["lab/engine", "check", "logs/judge"],
    "cli": ["lab/experiments"],
}


def allowed(folder):
    return {folder}.union(*map(allowed, MAY_USE[folder]))


def test_each_folder_includes_only_what_it_may_use():
    includes = [
        (path.relative_to(SOURCE), Path(header))
        for path in SOURCE.rglob("*.[ch]")
        for header in re.findall(r'^\s*#\s*include\s+"([^"]+)"', path.read_text(), re.MULTILINE)
        if header != "shardcheck.h"
    ]
    assert {str(path.parent) for path, _ in includes} - MAY_USE.keys() == set(), "give the new folder a row"
    assert len(includes) > len(MAY_USE)
    assert [
        f"{path}: {header}" for path, header in includes if str(header.parent) not in allowed(str(path.parent))
    ] == []
