import ast
import graphlib
import inspect
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest

import nodeplug
from nodeplug.cli.serve import command
from tests.manual.samples import PROJECT


def test_each_public_name_is_in_the_reference():
    reference = (PROJECT / "docs/sdk.md").read_text()
    assert dir(nodeplug) == sorted(nodeplug.__all__)
    for name in nodeplug.__all__:
        value = getattr(nodeplug, name)
        assert (value.__name__, bool(value.__doc__)) == (name, True)
        assert re.search(rf"(# |`){name}\b", reference), name
    with pytest.raises(AttributeError):
        nodeplug.Plugin  # noqa: B018


def test_the_keywords_of_serve_are_the_flags_of_the_command():
    keywords = set(inspect.signature(nodeplug.serve).parameters) - {"driver"}
    flags = {parameter.name for parameter in command.params}
    assert keywords == flags - {"target", "config", "devices", "options", "version"}


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        ("import nodeplug; nodeplug.Driver, nodeplug.Device", {"grpc", "asyncio"}),
        (
            "import nodeplug.cli.serve, nodeplug.agent, nodeplug.plugin.server,"
            "nodeplug.plugin.deviceplugin.plugin",
            {"rich", "prometheus_client", "cryptography", "tomllib"},
        ),
        (
            "import nodeplug.cli.serve, nodeplug.agent, nodeplug.plugin.dra.plugin",
            {"rich", "httpx2", "prometheus_client", "cryptography"},
        ),
    ],
)
def test_only_what_is_used_is_imported(program, unwanted):
    program += "; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert unwanted.isdisjoint(loaded)


def test_a_plain_driver_loads_nothing_of_network_drivers():
    program = (
        "import nodeplug.cli.serve, nodeplug.agent, nodeplug.plugin.dra.plugin, sys;"
        "import nodeplug.plugin.deviceplugin.plugin; nodeplug.serve; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    parts = ("network", "nri", "ttrpc")
    assert [m for m in loaded if m.startswith("nodeplug") and any(p in m for p in parts)] == []


def test_each_library_that_the_source_imports_is_declared():
    def plain(name):
        return name.lower().replace("_", "-")

    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["cel"]]
    declared = {plain(re.match(r"[\w-]+", each)[0]) for each in needs}
    providers, undeclared = packages_distributions(), set()
    for path in Path(nodeplug.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                top = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
                if declared.isdisjoint(map(plain, providers.get(top, ()))):
                    undeclared.add(top)
    # Only pytest loads the fixtures.
    assert undeclared - sys.stdlib_module_names == {"nodeplug", "pytest", "pytest_asyncio"}


def test_no_module_is_in_an_import_cycle():
    """grimp, which comes with import-linter, also sees imports in functions and for typing."""
    graph = grimp.build_graph("nodeplug", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # or CycleError names one
    assert order.index("nodeplug.errors") < order.index("nodeplug.plugin.server")
