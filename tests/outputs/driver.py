"""A driver that uses enough of the SDK for every key and metric to show."""

import logging

import nodeplug


class Sample(nodeplug.Driver):
    name = "example.ai"

    def discover(self):
        node = nodeplug.DeviceNode("/dev/null", "/dev/foo")
        mount = nodeplug.Mount("/usr", "/opt/foo")
        yield nodeplug.Device("foo-0", resource="foo", nodes=[node], mounts=[mount])
        yield nodeplug.Device("bad-0", resource="bad")
        owned = nodeplug.DeviceNode("/dev/null", "/dev/bar", uid=1, gid=1, mode=0o600)
        yield nodeplug.Resource("bar", api="dra")
        yield nodeplug.Device("bar-0", resource="bar", nodes=[owned])

    def prepare(self, allocation):
        if allocation.devices[0].id == "bad-0":
            error = nodeplug.PrepareError("the cable is out")
            logging.getLogger(__name__).error("cannot prepare", exc_info=error)
            raise error
