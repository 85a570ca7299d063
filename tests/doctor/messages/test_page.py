"""`python -m tests.doctor.messages.test_page` writes the catalogue at the end of docs/logs.md."""

from pathlib import Path

from nodeplug.doctor.messages import TOPICS, catalogue

PAGE = Path(__file__).parents[3] / "docs/logs.md"
HEADING = "## Known messages\n"


def listing():
    lines = [HEADING]
    for topic, title in TOPICS.items():
        lines += [f"### {title}", "", "| ID | Severity | Means |", "| --- | --- | --- |"]
        lines += [f"| `{k.id}` | {k.severity} | {k.title}. |" for k in catalogue(topic)] + [""]
    return "\n".join(lines)


def test_the_page_lists_every_message():
    assert PAGE.read_text().endswith(listing())


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + listing())
