"""Works out which token comes before each one that a pass reads, through padding, packing and caches."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

Table = list[list[int]]  # a row for each line of the batch
NONE = -1
# In calls of the first module with no backward between them.
DETAILED_ROUNDS = 8
RECORDED_ROUNDS = 256
# Layers are recorded in the first few passes of any model, and in a language model's until it has read so many more.
DETAILED_TOKENS = 512
REMEMBERED_CACHES = 4096

# What an argument is for, by its name. The first that fits counts.
ROLES = {
    "ignored": re.compile(r"use_|label|target|seq_idx|cu_seq|_len|length|num_logits|logits_to_keep|slot_|block_tab"),
    "positions": re.compile(r"pos(ition|_|$)|offset"),
    "mask": re.compile(r"mask"),
    "cache": re.compile(r"past|cache|(^|_)kv|state(?!s)|(^|_)mems"),
}


def role_of(name: str) -> str | None:
    return next((role for role, pattern in ROLES.items() if pattern.search(name.lower())), None)


@dataclass
class Arguments:
    """What a pass was given."""

    ids: Table
    positions: Table | None = None
    padding: Table | None = None  # a mask with a number for each place, the cache's first; 0 hides it
    # Of a mask with a row for each token: how far back the latest place is that it sees, 0 for none, or NONE for
    # padding; and how many it sees.
    steps_back: Table | None = None
    visible: Table | None = None
    cached: int | None = None  # places in the cache, where that is known
    marks: Sequence[Hashable] | None = None  # of each line's cache, as `Sequences.remember` got them


class Sequences:
    """A *place* is one entry of a pass's ids; a rank's are numbered from 0. A line's *history* has the place of each
    of its columns so far, or NONE for padding."""

    def __init__(self) -> None:
        self._places: list[tuple[int, int]] = []  # the token, and the place before it
        self._histories: Table = []  # of the latest pass
        self._by_mark: dict[Hashable, list[int]] = {}

    @property
    def count(self) -> int:
        return len(self._places)

    def add(self, given: Arguments) -> list[list[list[int]]] | None:
        """The `places` of docs/traces.md; None if the cache holds tokens that were never seen."""
        lines, histories = [], []
        for line in range(len(given.ids)):
            if (history := self._history(given, line)) is None:
                return None
            histories.append(list(history))
        for line, history in enumerate(histories):
            lines.append(self._extend(given, line, history))
        self._histories = histories
        return lines

    def remember(self, marks: Sequence[Hashable]) -> None:
        """A cache is known by its contents, since programs copy it, and a beam search reorders it."""
        if len(marks) == len(self._histories):
            self._by_mark.update(zip(marks, self._histories, strict=True))
        while len(self._by_mark) > REMEMBERED_CACHES:
            del self._by_mark[next(iter(self._by_mark))]

    def ends(self) -> list[tuple[int, list[int]]]:
        """For each line of the latest pass: how many columns of padding end it, and its last sequence's tokens."""
        found = []
        for history in self._histories:
            after = next((count for count, place in enumerate(reversed(history)) if place != NONE), len(history))
            place, ids = history[-1 - after] if after < len(history) else NONE, []
            while place != NONE:
                token, place = self._places[place]
                ids.append(token)
            found.append((after, ids[::-1]))
        return found

    def _history(self, given: Arguments, line: int) -> list[int] | None:
        width = len(given.ids[line])
        if given.cached == 0 or (given.padding and len(given.padding[line]) == width > 1 and given.cached is None):
            return []
        known = self._by_mark.get(given.marks[line]) if given.marks else None
        latest = self._histories[line % len(self._histories)] if self._histories else None
        if given.cached is not None:
            return known or (latest and latest[: given.cached])
        history = known or (latest if len(self._histories) == len(given.ids) else None) or []
        if not given.positions:  # the model keeps count itself, if it has a cache at all
            return history if known or width == 1 else []
        start = given.positions[line][0]
        if 0 < start < len(history) and history[start] != NONE:
            again = self._places[history[start]][0] == given.ids[line][0]
            if NONE not in history and (again or (width == 1 and start < len(history) - 1)):
                return history[:start]  # it writes over the cache's end
        continues = start > 0 and (width == 1 or start >= len(history) - history.count(NONE))
        return history if continues else []

    def _extend(self, given: Arguments, line: int, history: list[int]) -> list[list[int]]:
        ids, rows = given.ids[line], []
        mask = given.padding[line] if given.padding else None
        if mask and len(mask) < len(history) + len(ids):  # it leaves the cache open
            mask = [1] * (len(history) + len(ids) - len(mask)) + mask
        visible = sum(map(bool, mask[: len(history)])) if mask else len(history)
        previous = next((place for place in reversed(history) if place != NONE), NONE)
        for column, token in enumerate(ids):
            position = given.positions[line][column] if given.positions else NONE
            hidden = bool(mask and not mask[len(history)])
            visible += not hidden
            if given.steps_back and given.visible:
                back, visible = given.steps_back[line][column], given.visible[line][column]
                hidden = back == NONE
                if back != 1:
                    previous = history[-back] if 0 < back <= len(history) else NONE
            if position == 0 and column:
                previous = NONE
            if hidden or token < 0:
                rows.append([NONE, NONE, position, NONE])
                history.append(NONE)
            else:
                rows.append([token, previous, position, visible])
                history.append(previous := len(self._places))
            self._places.append((rows[-1][0], rows[-1][1]))
        return rows


def first_scored(columns: int, rows: int, keeps_last: bool) -> int | None:
    """The column that the first of so many rows of logits belongs to."""
    if rows == 1 or (keeps_last and rows <= columns):
        return columns - rows
    return 0 if columns - rows in (0, 1) else None  # nothing follows the last token, so a model may leave it out
