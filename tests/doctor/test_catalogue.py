"""docs/doctor.md lists what the code has. `python -m tests.doctor.test_catalogue` prints that."""

from pathlib import Path

from nodeplug.diagnosis import KNOWN
from nodeplug.doctor.rules import RULES

PAGE = Path(__file__).parents[2] / "docs/doctor.md"


def table(heading, rows):
    lines = [f"| ID | {heading} |", "| --- | --- | --- |"]
    return "\n".join([*lines, *(f"| `{a}` | {b} | {c} |" for a, b, c in rows)]) + "\n"


RULE_TABLE = table("At worst | Finds", [(r.id, r.severity, r.summary) for r in RULES])
MESSAGE_TABLE = table("Severity | Means", [(k.id, k.severity, f"{k.title}.") for k in KNOWN])


def test_the_page_lists_every_rule_and_message():
    page = PAGE.read_text() + "\n"
    assert RULE_TABLE + "\n" in page
    assert MESSAGE_TABLE + "\n" in page


if __name__ == "__main__":
    print(RULE_TABLE, MESSAGE_TABLE, sep="\n")
