"""A row of the tables in cases/: two commands and the right answer."""

import csv
import hashlib
import shlex
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
FOLDERS = (HERE / "programs", HERE.parents[1] / "tests" / "frameworks")
PROGRAMS = {path.name: str(path) for folder in FOLDERS for path in folder.glob("*/*.py")}
# The tables that were run during development before any row was held out.
OLDER = ("libraries", "public_bugs")


@dataclass(frozen=True)
class Case:
    table: str
    name: str  # FAMILY or FAMILY-VARIANT
    environment: str  # a key of environments.ENVIRONMENTS
    ref: str
    test: str
    accept: str  # the right answer, then others that will do; `setup>rounding` is `setup` with `rounding` behind it
    place: str = ""  # a regular expression for a bug's first tensor; empty if the fault has no one place
    proof: str = ""  # a key of proof.LIMITS, and any flag that the proof needs; see proof.levelled
    flags: str = ""  # for `check`
    mention: str = ""  # a regular expression that the report must match
    report: str = ""  # the public thread
    note: str = ""

    @property
    def id(self):
        return f"{self.table}/{self.name}"

    @property
    def truth(self):
        return self.accept.split(",")[0].split(">")[0]

    @property
    def is_held_out(self):
        """A quarter of the families, so that a healthy pair and its faulty one fall on the same side."""
        family = self.name.partition("-")[0]
        return self.table not in OLDER and hashlib.sha256(family.encode()).digest()[0] % 4 == 0


def command(line, launcher):
    """The words of a table's `python ...` or `torchrun --nproc-per-node N ...`, for this launcher."""
    words = shlex.split(line)
    ranks, rest = (int(words[2]), words[3:]) if words[0] == "torchrun" else (1, words[1:])
    return [*launcher(ranks), *(PROGRAMS.get(word, word) for word in rest)]


def all_cases():
    return [
        Case(table.stem, **row)
        for table in sorted((HERE / "cases").glob("*.tsv"))
        for row in csv.DictReader(table.read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE, restval="")
    ]
