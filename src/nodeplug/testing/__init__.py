"""The pytest plugin: the `kubelet` and `async_kubelet` fixtures.

pytest loads this in every test run, so it imports the kubelet only when a test asks for it.
It drives the kubelet only through `harness`, and `blocking` runs that on a thread of its own.
"""

from collections.abc import AsyncIterator, Generator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from nodeplug.errors import with_fix

if TYPE_CHECKING:
    from nodeplug.harness import Harness
    from nodeplug.testing.blocking import BlockingHarness

_HARNESS = pytest.StashKey["Harness | BlockingHarness"]()


@pytest.fixture
def kubelet(request: pytest.FixtureRequest) -> Iterator["BlockingHarness"]:
    """An embedded kubelet with its own directories and API server, for a plain test."""
    from nodeplug.testing.blocking import BlockingHarness

    with BlockingHarness(**_options(request)) as harness:
        request.node.stash[_HARNESS] = harness
        yield harness


@pytest.fixture
def async_kubelet(request: pytest.FixtureRequest) -> "Harness":
    """The same for an async test, on that test's event loop. Needs pytest-asyncio or anyio."""
    if "anyio_backend" in request.fixturenames:
        name = "_nodeplug_under_anyio"
    elif request.config.pluginmanager.has_plugin("asyncio"):
        name = "_nodeplug_under_asyncio"
    else:
        _refuse(
            "async_kubelet needs an async test",
            "install pytest-asyncio or use pytest.mark.anyio, "
            "or take the `kubelet` fixture in a plain test",
        )
    harness: Harness = request.getfixturevalue(name)
    return harness


def _async_fixture() -> Any:
    """A function for each plugin, because pytest-asyncio marks the one that it is given."""

    async def harness(request: pytest.FixtureRequest) -> AsyncIterator["Harness"]:
        from nodeplug.harness import Harness

        async with Harness(**_options(request)) as running:
            request.node.stash[_HARNESS] = running
            yield running

    return harness


_nodeplug_under_anyio = pytest.fixture(_async_fixture(), name="_nodeplug_under_anyio")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "kubelet(**options): arguments for the kubelet fixtures, as in kubernetes='1.25'"
    )
    if config.pluginmanager.has_plugin("asyncio"):
        from types import ModuleType

        import pytest_asyncio

        holder = ModuleType("nodeplug.testing.asyncio")
        fixture = pytest_asyncio.fixture(_async_fixture(), name="_nodeplug_under_asyncio")
        vars(holder)["_nodeplug_under_asyncio"] = fixture
        config.pluginmanager.register(holder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A failed test shows what the kubelet saw and what its commands printed."""
    report = yield
    if report.when == "call" and report.failed and (harness := item.stash.get(_HARNESS, None)):
        report.sections.append(("kubelet events", "\n".join(map(str, harness.events[-50:]))))
        for plugin in harness.plugins:
            if output := getattr(plugin, "output", ""):
                report.sections.append(("plugin output", output[-8000:]))
    return report


def _options(request: pytest.FixtureRequest) -> dict[str, Any]:
    """The marker nearest to the test wins."""
    markers = list(request.node.iter_markers("kubelet"))[::-1]
    if any(marker.args for marker in markers):
        _refuse("the kubelet marker takes only keywords", "write kubelet(kubernetes='1.25')")
    return {name: value for marker in markers for name, value in marker.kwargs.items()}


def _refuse(cause: str, fix: str) -> NoReturn:
    pytest.fail(with_fix(cause, fix), pytrace=False)
