"""Finds the pairs in a folder that `check` wrote, judges them again, and says how two reports differ."""

import json
import math
import re
import subprocess

NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
PATH = re.compile(r"(?<![\w)])/[^\s`'\"]+")


def traces_for(test, home):
    """The reference in `home` that `test` was run against, and its twins. A later round has a suffix."""
    first, dash, rest = test.name.partition("-")
    suffixes = [dash + rest, f"-for-{test.name}", f"-for-{first}", ""]
    suffix = next(suffix for suffix in suffixes if (home / f"ref{suffix}").is_dir())
    twins = sorted(home.glob(f"twin[0-9]{suffix}")) or sorted(home.glob("twin[0-9]"))
    return home / f"ref{suffix}", twins


def compare(shardcheck, ref, test, twins, cwd=None):
    flags = [word for twin in twins for word in ("--twin", twin)]
    done = subprocess.run([shardcheck, "compare", "--json", ref, test, *flags], capture_output=True, cwd=cwd)
    try:
        return json.loads(done.stdout)
    except ValueError:
        return {"crash": f"exit {done.returncode}: {done.stderr[-200:].decode(errors='replace')}"}


def without_paths(value):
    """The commands and the folders in a report change from run to run."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items() if key not in ("ref", "test")}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    return PATH.sub("PATH", value) if isinstance(value, str) else value


def same_text(old, new, tolerance):
    """A printed number may round the other way in its last digit."""
    if not tolerance or NUMBER.sub("#", old) != NUMBER.sub("#", new):
        return old == new
    return all(
        a == b or ("." in a and abs(float(a) - float(b)) <= 1.01 * last_digit(a) + tolerance * abs(float(a)))
        for a, b in zip(NUMBER.findall(old), NUMBER.findall(new), strict=True)
    )


def last_digit(number):
    digits, _, exponent = number.partition("e")
    return 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


def differences(old, new, tolerance=0.0, at=""):
    """A line for each value that differs by more than the relative `tolerance`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, "(absent)"), new.get(key, "(absent)"), tolerance, f"{at}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (a, b) in enumerate(zip(old, new, strict=True)):
            yield from differences(a, b, tolerance, f"{at}[{index}]")
    elif isinstance(old, list) and isinstance(new, list):
        lost, gained = [x for x in old if x not in new], [x for x in new if x not in old]
        yield f"{at[1:]}: lost {json.dumps(lost)}, gained {json.dumps(gained)}"
    elif not same_value(old, new, tolerance):
        yield f"{at[1:]}: {json.dumps(old)} -> {json.dumps(new)}"


def same_value(old, new, tolerance):
    if isinstance(old, str) and isinstance(new, str):
        return same_text(old, new, tolerance)
    if isinstance(old, int | float) and isinstance(new, int | float):
        return math.isclose(old, new, rel_tol=tolerance)
    return old == new
