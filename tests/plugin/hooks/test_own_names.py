"""A driver keeps the names that it sets in its class or on itself."""

import pytest

from nodeplug import Device, Driver, Edits


class Own(Driver):
    name = "own.example.com"
    Options = concurrency = node = hooks = groups = "mine"

    def discover(self):
        yield Device("a", resource="r")

    def prepare(self, allocation):
        return Edits(env={"PLUGIN": self.plugin() if callable(self.plugin) else self.plugin})

    def attach(self, *arguments):
        raise AssertionError("nodeplug called a method of the driver's own")

    detach = allocations = update_status = attach


class InTheClass(Own):
    plugin = "mine"


class InStart(Own):
    def start(self):
        self.plugin = "mine"


class AMethod(Own):
    def plugin(self):
        return "mine"


@pytest.mark.kubelet(timeout=60)
@pytest.mark.parametrize("api", ["device-plugin", "dra"])
@pytest.mark.parametrize("make", [InTheClass, InStart, AMethod])
def test_it_serves_with_its_own_names(kubelet, caplog, make, api):
    kubelet.serve(make(), api=api)
    if api == "dra":
        pod = kubelet.run_pod(claims=[kubelet.create_claim(Own.name)])
    else:
        pod = kubelet.run_pod({f"{Own.name}/r": 1})
    assert pod.env == {"PLUGIN": "mine"}
    kubelet.delete_pod(pod)
    assert "is not a hook" not in caplog.text
