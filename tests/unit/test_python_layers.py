"""The Python package's layers, read from its source. Imports count even for types, or inside functions."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "python" / "shardcheck"
# From the bottom up. A module may import from its own layer and those before it.
LAYERS = (
    "library",
    "recorder",
    "onnx",
    "servers",
    "pytorch.compat",
    "pytorch.tensors",
    "pytorch.placements",
    "pytorch.patches",
    "pytorch.adapters",
    "pytorch.record",
    "pytorch.model",
    "pytorch.observe",
    "pytorch.intervene",
    "pytorch.audit",
    "pytorch",
    "capture",
)
# What the launcher and the capture signal to each other, and the hook by which both wait for an import.
SIGNALS = {"inject.imports", "inject.peers", "inject.signs", "inject.stopping", "inject.turn"}
# Private names that are not PyTorch's.
OTHERS_PRIVATE = {
    "pytorch.adapters.megatron": {"_GLOBAL_ARGS", "_BaseDataParallel"},
    "pytorch.adapters.zero": {"_config", "_partition_all_parameters"},
    "pytorch.audit.record": {"_getframe"},
    "pytorch.audit.tracker": {"_getframe", "_like"},
    "pytorch.intervene.loss_factor": {"_like"},  # the end of `zeros_like` and its kin
    "pytorch.observe.batches": {"_getframe"},
    "pytorch.patches": {"_apply_muon_to_accumulated_grads", "_exit"},
}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip(".")


PATHS = {name_of(path): path for path in sorted(PACKAGE.rglob("*.py"))}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len, default=None)


def imports_of(module):
    """Every dotted name that the module imports, in full."""
    package = PATHS[module].relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, (*start, node.module, alias.name))) for alias in node.names)


def own_imports(module):
    names = (name.partition(".")[2] for name in imports_of(module) if name.partition(".")[0] == "shardcheck")
    return {name if name in PATHS else name.rpartition(".")[0] for name in names}


def test_there_is_no_import_circle():
    graphlib.TopologicalSorter({module: own_imports(module) for module in PATHS}).prepare()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    modules = [module for module in PATHS if layer_of(module) == layer]
    below = LAYERS[: LAYERS.index(layer) + 1]
    assert modules
    assert not [(m, used) for m in modules for used in own_imports(m) - SIGNALS if layer_of(used) not in below]


def test_the_recorder_imports_no_framework():
    modules = [module for module in PATHS if layer_of(module) in ("library", "recorder")]
    tops = {name.partition(".")[0] for module in modules for name in imports_of(module)}
    assert tops - sys.stdlib_module_names == {"shardcheck"}


def private_names(module):
    """Those of other objects: attributes, imports, and the strings that `getattr` or `vars` could take."""
    names = [part for name in imports_of(module) for part in name.split(".")]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names.append(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            names += node.value.split(".")
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_private_pytorch_names_stay_in_compat():
    modules = [module for module in PATHS if module.startswith("pytorch") and module != "pytorch.compat"]
    assert {module: names for module in modules if (names := private_names(module))} == OTHERS_PRIVATE
    assert "_C" in private_names("pytorch.compat")
