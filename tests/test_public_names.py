import inspect
import re
import subprocess
import sys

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
            "import nodeplug.cli.serve, nodeplug.agent, nodeplug.plugin.runner,"
            "nodeplug.plugin.device.plugin",
            {"rich", "lightkube", "prometheus_client", "cryptography", "tomllib"},
        ),
        (
            "import nodeplug.cli.serve, nodeplug.agent, nodeplug.plugin.dra.plugin",
            {"rich", "lightkube", "httpx2", "prometheus_client", "cryptography"},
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
        "import nodeplug.plugin.device.plugin; nodeplug.serve; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    parts = ("network", "nri", "ttrpc", "framing")
    assert [m for m in loaded if m.startswith("nodeplug") and any(p in m for p in parts)] == []
