"""The tests that authoring.py times."""

import pytest

from examples.foo import Foo

pytestmark = pytest.mark.parametrize("repeat", range(21))


def test_device_plugin(kubelet, repeat):
    kubelet.serve(Foo())
    assert kubelet.run_pod({"example.ai/foo": 2}).env["FOO"] == "foo-0,foo-1"


def test_dra(kubelet, repeat):
    kubelet.serve(Foo(), api="dra")
    claim = kubelet.create_claim("example.ai", count=2)
    assert kubelet.run_pod(claims=[claim]).env["FOO"] == "foo-0,foo-1"


def test_wipe(kubelet, repeat):
    kubelet.serve(Foo(), api="dra").stop()
    kubelet.wait_for_event("wipe-queued", "example.ai")
    assert kubelet.slices()
    kubelet.advance(30)
    kubelet.wait_for_slices(lambda slices: not slices)
