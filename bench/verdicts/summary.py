"""Tables from the records of a run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Record = dict[str, Any]
PRECISIONS = ("fp32", "bf16", "fp16")
# Faults of tests/support/programs beyond the 35 kinds from public reports. They count as pairs, and not as kinds.
FURTHER_KINDS = {"output_not_reduced", "output_reduced_twice", "embedding_mask_edge", "unexplained"}


def having(records: Iterable[Record], **wanted: object) -> list[Record]:
    return [record for record in records if all(record[key] == value for key, value in wanted.items())]


def grouped(records: Iterable[Record], key: Callable[[Record], Any]) -> list[tuple[Any, list[Record]]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return sorted(groups.items())


def share(items: list[Any], holds: Callable[[Any], object]) -> str:
    return f"{sum(bool(holds(item)) for item in items)} of {len(items)}"


def is_right(record: Record) -> bool:
    return record["verdict"] == record["expected"]


def table(title: str, head: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([f"## {title}\n", "| " + " | ".join(head) + " |", "|---" * len(head) + "|", *lines]) * bool(lines)


def by_source(records: list[Record]) -> list[tuple[tuple[str, str], list[Record]]]:
    return grouped(records, lambda record: (record["source"], record["precision"]))


def healthy(records: list[Record]) -> str:
    verdicts = ["rounding", "bug", "setup", "inconclusive", "failed"]
    rows = [
        [*key, len(some), len({r["ref"] for r in some}), *(len(having(some, verdict=verdict)) for verdict in verdicts)]
        for key, some in by_source(records)
    ]
    return table("Healthy pairs", ["Program", "Type", "Pairs", "References", *verdicts], rows)


def differing(title: str, records: list[Record]) -> str:
    rows = []
    for key, some in by_source(records):
        found = list(filter(is_right, some))
        shares = [share(some, is_right), share(found, lambda r: r["placed"]), share(found, lambda r: r["named"])]
        rows.append([*key, *shares, len(having(some, verdict="rounding"))])
    return table(title, ["Program", "Type", "Found", "Placed", "Named", "Called `rounding`"], rows)


def kinds(title: str, records: list[Record]) -> str:
    """A kind counts only if every one of its pairs does."""
    rows = []
    for precision in PRECISIONS[:2]:
        listed = [r for r in having(records, precision=precision) if r["kind"] not in FURTHER_KINDS]
        every = [some for _, some in grouped(listed, lambda record: record["kind"])]
        found = [some for some in every if all(map(is_right, some))]
        placed, named = (share(found, lambda some, key=key: all(r[key] for r in some)) for key in ("placed", "named"))
        rows += [[precision, f"{len(found)} of {len(every)}", placed, named]] * bool(every)
    return table(title, ["Type", "Always found", "Always placed", "Always named"], rows)


def other_rules(records: list[Record]) -> str:
    scored = [record for record in records if record.get("alarms")]
    columns = [
        having(scored, expected=label, precision=type) for label in ("rounding", "bug") for type in PRECISIONS[:2]
    ]
    rows = [["shardcheck", *(share(some, lambda r: r["verdict"] == "bug") for some in columns)]] * bool(scored)
    for rule in scored[0]["alarms"] if scored else []:
        rows.append([rule, *(share(some, lambda r, rule=rule: r["alarms"][rule]) for some in columns)])
    return table("Other rules", ["Rule", "False alarms, fp32", "bf16", "Bugs found, fp32", "bf16"], rows)


def stirring(records: list[Record]) -> str:
    rows = []
    for thorough, some in grouped(records, lambda record: record["thorough"]):
        bugs = [having(some, expected="bug", precision=precision) for precision in PRECISIONS[:2]]
        rows.append(
            [
                "`--thorough`" if thorough else "`--no-thorough`",
                *(share(each, is_right) for each in bugs),
                share(having(some, expected="bug"), lambda record: record["placed"]),
                share(having(some, expected="rounding"), is_right),
            ]
        )
    return table("A fresh model", ["Flag", "Found, fp32", "Found, bf16", "Placed", "Healthy pairs passed"], rows)


def scale_errors(records: list[Record]) -> str:
    groups = grouped(records, lambda r: (r["precision"], r["id"].split()[0], abs(r["scale_error"])))
    rows = [[*key[:2], f"{100 * key[2]:g}%", share(some, is_right)] for key, some in groups]
    return table("A factor on all gradients", ["Type", "Pair", "Error, up and down", "Found"], rows)


def flaw(record: Record) -> str | None:
    if not is_right(record):
        return f"`{record['verdict']}`"
    if record["expected"] == "rounding":
        return None
    return "wrong place" if not record["placed"] else None if record["named"] else "wrong kind"


def misses(records: list[Record]) -> str:
    rows = [[r["part"], r["id"], flaw(r), r["said"]] for r in records if flaw(r) and r["scale_error"] is None]
    return table("Every miss", ["Part", "Pair", "What is wrong", "First finding"], sorted(rows))


def tables(records: list[Record]) -> Iterator[str]:
    main = [record for record in records if record["part"] not in ("thorough", "scale")]
    yield healthy(having(main, expected="rounding"))
    for label, title in (("bug", "Bugs"), ("setup", "Set-up differences")):
        yield differing(f"{title}, by pair", having(main, expected=label))
        yield kinds(f"{title}, by kind", having(main, expected=label))
    yield other_rules(main)
    yield stirring(having(records, part="thorough"))
    yield scale_errors(having(records, part="scale"))
    yield misses(records)


def summarise(records: list[Record]) -> str:
    return "\n\n".join(filter(None, tables(records)))
