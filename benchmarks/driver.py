"""An SDK driver that gives containers what the Go peers do. Its size comes from $JOB."""

import json
import os

import nodeplug

DEVICES, RESOURCES, PORTS = json.loads(os.environ["JOB"])


class Foo(nodeplug.Driver):
    name = "go.example.com"
    watch = (PORTS,)

    def discover(self):
        print("discover was called", flush=True)
        count = DEVICES + len(os.listdir(PORTS))
        for index in range(count * RESOURCES):
            yield nodeplug.Device(
                f"foo-{index}",
                resource=f"foo{index % RESOURCES}",
                nodes=[nodeplug.DeviceNode("/dev/null", f"/dev/foo-{index}")],
                attributes={"index": index, "model": "foo"},
                capacity={"memory": "80Gi"},
            )

    def prepare(self, allocation):
        return nodeplug.Edits(env={"FOO": ",".join(device.id for device in allocation.devices)})
