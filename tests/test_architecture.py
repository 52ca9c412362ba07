"""Imports go in one direction, and no package reads another's private members."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

PACKAGE = "clustglmm_jax"
ROOT = Path(__file__).parents[1] / "src" / PACKAGE
LAYERS = (  # each may import those before it
    *("exceptions", "_validation", "_arrays", "_progress", "_threads", "_jax"),
    *("models", "inference", "design", "posterior", "analysis", "io", "batch"),
    *("numpyro_interface", "mixture", "location_scale"),
    *("plots", "mnix", "datasets", "loading", "__init__"),
)
ARRAY_LAYERS, TABLE_LIBRARIES = LAYERS[: LAYERS.index("design")], {"pandas", "xarray", "narwhals"}
NAMED_TUPLE_MEMBERS = {"_replace", "_asdict", "_fields", "_field_defaults", "_make"}
TREES = {
    path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text("utf-8"))
    for path in ROOT.rglob("*.py")
}


def list_imports(nodes):
    """List each imported name as the tuple of its dotted parts."""
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports must be absolute."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [tuple(name.split(".")) for name in names]


def find_layer_violations(module, tree):
    """Imports inside functions and for type checking count too."""
    layer, violations = module[0], []
    for name in list_imports(ast.walk(tree)):
        if name[0] == PACKAGE:
            is_private = name[1] != layer and any(x.startswith("_") for x in name[2:])
            is_violation = is_private or LAYERS.index(name[1]) > LAYERS.index(layer)
        else:
            is_violation = layer in ARRAY_LAYERS and name[0] in TABLE_LIBRARIES
        violations += [".".join(name)] * is_violation
    return violations


def test_imports_follow_the_layers():
    violations = {module: find_layer_violations(module, tree) for module, tree in TREES.items()}
    assert {module: names for module, names in violations.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from clustglmm_jax.design import layout",
        "import pandas as pd",
        "from clustglmm_jax.models.marginal import _search",
    ],
)
def test_a_violation_is_detected(source):
    assert find_layer_violations(("inference", "gibbs"), ast.parse(source))


def test_no_modules_form_an_import_cycle():
    graph = {
        module: {
            name[1:length]
            for name in list_imports(tree.body)
            for length in (len(name) - 1, len(name))
            if name[0] == PACKAGE and name[1:length] in TREES
        }
        for module, tree in TREES.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # which raises for a cycle
    assert order.index(("mixture", "fit")) < order.index(("mixture", "model"))


def test_private_members_are_read_only_in_the_package_that_defines_them():
    defined, read = defaultdict(set), defaultdict(set)
    for (layer, *_), tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                defined[layer].add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[layer].add(node.id)
            elif isinstance(node, ast.Attribute):
                (read if isinstance(node.ctx, ast.Load) else defined)[layer].add(node.attr)
    violations = [
        (layer, name)
        for layer, names in read.items()
        for name in names - defined[layer] - NAMED_TUPLE_MEMBERS
        if name.startswith("_") and not name.endswith("__")
    ]
    assert violations == []
