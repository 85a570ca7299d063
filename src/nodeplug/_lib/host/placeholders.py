"""The words in braces that point a command at an embedded kubelet."""

import re
from pathlib import Path
from typing import NamedTuple


class Placeholders(NamedTuple):
    root: Path
    plugin_directory: Path
    cdi_directory: Path
    kubeconfig: Path
    node_name: str
    pod_uid: str

    def fill(self, text: str) -> str:
        """Other braces stay, since an argument may be JSON or a shell script."""
        values = self._asdict()
        return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text)
