"""The fenced blocks of the README and the manual."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """From a first line such as `# foo.py`."""
        named = re.match(r"# ([\w-]+\.\w+)\n", self.text)
        return named and named[1]


def samples(*languages):
    found = []
    for page in PAGES:
        text = page.read_text()
        for block in FENCE.finditer(text):
            if block[2] in languages:
                line = text.count("\n", 0, block.start()) + 1
                found.append(Sample(page, line, block[2], textwrap.dedent(block[3])))
    return found


def yaml_with(key):
    return [one for one in samples("yaml") if re.search(rf"^{key}:", one.text, re.MULTILINE)]


def values_samples():
    return [sample for sample in samples("yaml") if sample.file_name == "values.yaml"]


def configuration_samples():
    return yaml_with("devices")


def manifest_samples():
    return yaml_with("kind")
