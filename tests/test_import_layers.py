"""Imports run from higher layers to lower ones, and form no cycle. Imports inside functions count too."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "radioformer_fast"
PACKAGE_DIRECTORIES = {PACKAGE: PACKAGE, f"{PACKAGE}.kernels": "kernels", f"{PACKAGE}.training": "training"}
# From the lowest. Packages on one layer may not import each other. "" is the package root.
LAYERS = (
    {"utils"},
    {"kernels"},
    {"data"},
    {"physics"},
    {"models"},
    {"inference"},
    {"survey", "training"},
    {""},
    {"bench"},
    {"cli"},
    {"__main__"},
)
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}


def find_modules():
    paths = {}
    for package, directory in PACKAGE_DIRECTORIES.items():
        for path in (ROOT / directory).rglob("*.py"):
            parts = path.relative_to(ROOT / directory).with_suffix("").parts
            paths[".".join([package, *parts]).removesuffix(".__init__")] = path
    return paths


def find_imports(source, package, modules):
    """The members of `modules` that `source`, a module of `package`, imports."""
    imported = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{parent}.{alias.name}" for alias in node.names)
            imported.update(name if name in modules else parent for name in names)
    return imported.intersection(modules)


def get_subpackage(module):
    return f"{module}.".split(".")[1]


@pytest.fixture(scope="module")
def import_graph():
    modules = find_modules()
    graph = {}
    for name, path in modules.items():
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        graph[name] = find_imports(path.read_text("utf-8"), package, modules)
    return graph


def test_find_imports_includes_deferred_and_relative_imports():
    source = "import os, a.b\ndef f():\n    from . import d\n    from ..e import name"
    assert find_imports(source, "a.c", {"a", "a.b", "a.c", "a.c.d", "a.e"}) == {"a.b", "a.c.d", "a.e"}


def test_every_subpackage_has_a_layer(import_graph):
    assert set(map(get_subpackage, import_graph)) == set(LAYER_INDICES)


def test_subpackages_import_only_lower_layers(import_graph):
    violations = [
        f"{importer} imports {imported}"
        for importer, imports in import_graph.items()
        for imported in imports
        if get_subpackage(importer) != get_subpackage(imported)
        and LAYER_INDICES[get_subpackage(importer)] <= LAYER_INDICES[get_subpackage(imported)]
    ]
    assert violations == []


def test_modules_form_no_import_cycle(import_graph):
    order = list(graphlib.TopologicalSorter(import_graph).static_order())  # raises CycleError, which names the cycle
    assert order.index(f"{PACKAGE}.utils.atomic_io") < order.index(f"{PACKAGE}.cli")
