"""Writes docs/checks.md from the checks: `python -m tools.generate.checks_page`."""

import re
import textwrap
from pathlib import Path

from nodeplug.check.checks import CHECKS

PAGE = Path(__file__).parents[2] / "docs/checks.md"

_SECTIONS = {"both": "Both APIs", "device-plugin": "Device plugins", "dra": "DRA drivers"}
_INTRODUCTION = """\
# The checks

<!-- Written from the code by `make docs`. -->

[`nodeplug check`](check.md) runs these {count} checks. Their IDs never change. The severity is that
of the fault described; a lesser form of it is a warning. A program that hangs or crashes in a call
fails the check that made the call, whatever its severity.
"""


def render():
    parts = [_INTRODUCTION.format(count=len(CHECKS))]
    for api, heading in _SECTIONS.items():
        parts.append(f"## {heading}\n")
        parts += [_entry(check) for check in CHECKS if check.api == api]
    return "\n".join(parts)


def _entry(check):
    facts = {"Expected": check.expected, "Why": check.why, "Fix": check.fix}
    lines = [
        f"### `{check.id}`",
        "",
        f"{_escaped(check.title)}. Severity: **{check.severity}**.",
        "",
    ]
    for label, text in facts.items():
        item = f"- **{label}:** {_escaped(text)}"
        lines += textwrap.wrap(item, 100, subsequent_indent="  ", break_on_hyphens=False)
    if check.sources:
        lines += ["- **Seen in:**", *(f"  - {_link(source)}" for source in check.sources)]
    return "\n".join(lines) + "\n"


def _link(source):
    """GitHub leads from an issue's address to a pull request of that number."""
    return f"[{source}](https://github.com/{source.replace('#', '/issues/')})"


def _escaped(text):
    return re.sub(r"[<*\[]", r"\\\g<0>", text)


if __name__ == "__main__":
    PAGE.write_text(render())
