"""Dependencies point one way, in the package and in the C++ sources. Imports inside functions count too."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hemibit

PACKAGE = Path(hemibit.__file__).parent
SOURCES = Path(__file__).resolve().parents[2] / "src"

# Lowest first. A part may use itself and the layers before its own, but not the other parts of its layer.
PYTHON_LAYERS = (
    {"core"},
    {"quantize"},
    {"checkpoint"},
    {"integrations", "parallel", "table_files"},
    {"measure"},
    {"compare", "roofline"},
    {"planning"},
    {"__init__"},
    {"console"},
    {"bench"},
    {"cli"},
    {"__main__"},
)
CPP_LAYERS = (
    {"hemibit"},
    {"base"},
    {"formats"},
    {"runtime"},
    {"quantize", "tables"},
    {"gemm"},
    {"roofline"},
    {"torch"},
)


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {member if member in MODULES else node.module for member in members}
    return names & MODULES.keys()


def part_of(module):
    first, *rest = MODULES[module].relative_to(PACKAGE).with_suffix("").parts
    is_loose = not (rest or first.startswith("__"))
    is_core = is_loose or first in ("nn", "ops") or module == "hemibit.planning.plan"
    return "core" if is_core else first


def may_use(layers, user, used):
    rank = {part: index for index, layer in enumerate(layers) for part in layer}
    return user == used or rank[used] < rank[user]


def test_no_module_imports_from_a_layer_above_its_own():
    edges = [(module, used) for module in MODULES for used in imports_of(module)]
    assert (
        "hemibit.compare.sources",
        "hemibit.integrations.transformers.quantizer",
    ) in edges  # one that is inside a function
    assert [edge for edge in edges if not may_use(PYTHON_LAYERS, *map(part_of, edge))] == []


def test_importing_the_package_loads_no_benchmark_or_command():
    code = "import sys, hemibit; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    unwanted = ("hemibit.bench", "hemibit.cli", "hemibit.compare", "hemibit.console", "hemibit.measure.timer")
    assert "hemibit.planning.planner" in loaded
    assert [name for name in loaded if name.startswith(unwanted)] == []


def test_imports_form_no_cycle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


@pytest.mark.skipif(not SOURCES.is_dir(), reason="the C++ sources are not beside the tests")
def test_no_source_includes_from_a_layer_above_its_own():
    edges = [
        (path.relative_to(SOURCES), Path(header))
        for path in SOURCES.rglob("*")
        if path.suffix in (".cpp", ".hpp", ".cu", ".cuh")
        for header in re.findall(r'^#include "(\w+/.+)"', path.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    assert edges
    assert [edge for edge in edges if not may_use(CPP_LAYERS, *(path.parts[0] for path in edge))] == []
