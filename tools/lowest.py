"""Prints what `make test-lowest` installs: each dependency at its floor, and the test tools."""

import re
import tomllib
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_TEST_TOOLS = ("hpack", "hypothesis", "jsonschema==", "pytest")
# The last with protoc 25. Generated code runs on every later protobuf, but on no earlier one.
_GENERATOR = "grpcio-tools==1.62.3"


def requirements():
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    for dependency in (*project["dependencies"], *project["optional-dependencies"]["cel"]):
        if not (floor := re.match(r"([\w-]+)>=([\d.]+)", dependency)):
            raise SystemExit(f"{dependency} has no floor. Fix: write it as NAME>=VERSION")
        yield "==".join(floor.groups())
    pins = (_ROOT / "requirements-dev.txt").read_text().splitlines()
    yield from (pin for pin in pins if pin.startswith(_TEST_TOOLS))
    yield "httpx2"  # for tests. Each release needs the httpcore2 of its own number.
    yield _GENERATOR


if __name__ == "__main__":
    print(*requirements(), sep="\n")
