"""Programs for the tests of flags and keywords."""

import json
import sys

import nodeplug

# Two programs for the checker. The first prepares only claims that are configured.
NEEDS_A_MODE = [
    *(sys.executable, "-m", "nodeplug", "serve", f"{__file__}:NeedsAMode", "--api=dra"),
    *("--kubelet-root={root}", "--plugin-directory={plugin_directory}"),
    "--cdi-directory={cdi_directory}",
]
SILENT = ["sh", "-c", "exec sleep 600", "{root}"]


class Echo(nodeplug.Driver):
    """It tells a pod what its hooks were given."""

    name = "example.ai"
    Config = dict

    def discover(self):
        for i in range(4):
            yield nodeplug.Device(f"foo-{i}", resource="foo", attributes={"index": i}, numa=i // 2)
        yield nodeplug.Device("bar-0", resource="bar")

    def prepare(self, allocation):
        return nodeplug.Edits(
            env={
                "IDS": ",".join(device.id for device in allocation.devices),
                "API": allocation.api,
                "ROOT": str(self.host_root),
                "REQUEST": str(allocation.request),
                "CONFIG": json.dumps(allocation.config),
                "CLASS_CONFIG": json.dumps(allocation.class_config),
            }
        )


class NeedsAMode(Echo):
    def prepare(self, allocation):
        if allocation.config != {"mode": "fast"}:
            raise nodeplug.PrepareError("the claim sets no mode")
        return super().prepare(allocation)
