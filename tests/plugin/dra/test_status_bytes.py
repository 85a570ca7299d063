"""Writing a status leaves the bytes of opaque values alone, since the API server compares them."""

import contextlib
import functools

import msgspec
import pytest

import nodeplug
from nodeplug.plugin.dra.claims import claim_message
from tests.kubelet.apiserver.http import Http
from tests.kubelet.apiserver.objects import SPELLINGS, nested
from tests.kubelet.apiserver.protobuf import field
from tests.plugin.dra.support import KEY, Lab, condition, opaque, result

GATES = {"DRAResourceClaimDeviceStatus": True}
OTHER = "other.example.com"


async def reporting(node, status):
    lab = Lab()
    lab.edits = lambda allocation: nodeplug.Edits(status={"a": status} if status else {})
    await node.serve_dra(lab)
    return lab


async def entries(node, claim):
    stored = await node.api.get("ResourceClaim", claim["metadata"]["name"])
    return stored["status"].get("devices", [])


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "node", [{"kubernetes": f"1.{minor}", "gates": GATES} for minor in (32, 33, 34)], indirect=True
)
async def test_it_is_written_however_the_parameters_are_spelt(node, spelling):
    await reporting(node, {"data": {"x": 1}})
    claim = await node.allocate(
        "a", config=[opaque(msgspec.Raw(SPELLINGS[spelling]), driver=OTHER)]
    )
    assert (await node.prepare(claim)).error == ""
    assert await entries(node, claim) == [KEY | {"data": {"x": 1}}]


@pytest.mark.parametrize(
    "data", [b'{"a": "&", "a": 1.0}', b'{"a":"\xff\\ud800"}', nested(5118)], ids=range(3)
)
async def test_another_drivers_data_keeps_its_bytes(node, data):
    lab = await reporting(node, None)
    await node.prepare(claim := await node.allocate("a", result("a", driver=OTHER)))
    claim["status"]["devices"] = [KEY | {"driver": OTHER, "data": msgspec.Raw(data)}]
    await node.api.update_status("ResourceClaim", claim)
    lab.plugin.update_status(lab.allocations[0], {"a": {"data": {"x": 1}}})
    await node.wait_until(lambda: any(r.path.endswith("/status") for r in node.api.requests))
    assert (await entries(node, claim))[1] == KEY | {"data": {"x": 1}}
    async with Http(node.api) as http:
        stored = (await http.protobuf("GET", http.path(claim))).content[4:]
    assert field(stored, 2, 3, 4, 5, 1) == data


async def test_a_claim_that_changes_between_reading_and_writing_is_read_again(node, monkeypatch):
    await reporting(node, {"data": {"x": 1}})
    claim, with_status = await node.allocate("a"), claim_message.with_status

    def interrupted(*arguments):
        node.api.load([claim | {"metadata": claim["metadata"] | {"labels": {"a": "b"}}}])
        return with_status(*arguments)

    monkeypatch.setattr(claim_message, "with_status", interrupted)
    assert (await node.prepare(claim)).error == ""
    assert [r.code for r in node.api.requests if r.path.endswith("/status")] == [409, 200]
    assert await entries(node, claim) == [KEY | {"data": {"x": 1}}]


async def test_a_claim_that_was_made_again_under_its_name_gets_no_status(node):
    lab = await reporting(node, None)
    await node.prepare(claim := await node.allocate("a"))
    await node.api.delete("ResourceClaim", name := claim["metadata"]["name"])
    again = await node.api.create("ResourceClaim", claim | {"metadata": {"name": name}})
    await node.api.update_status("ResourceClaim", again | {"status": claim["status"]})
    lab.plugin.update_status(lab.allocations[0], {"a": {"data": {"x": 1}}})
    await node.wait_until(lambda: sum(r.name == name for r in node.api.requests) >= 2)
    await node.prepare(await node.allocate("b"))  # a write would have come before this ends
    assert await entries(node, claim) == []


async def test_a_prepare_without_a_status_makes_one_request(node):
    await reporting(node, None)
    await node.prepare(await node.allocate("a"))
    assert [r.verb for r in node.api.requests if r.kind == "ResourceClaim"] == ["get"]


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"networkData": {"ips": "10.0.0.1/8"}}, "$.networkData.ips"),
        ({"conditions": [condition("A", observedGeneration=2**70)]}, "of device 'a'"),
        ({"conditions": [condition("A", reason="two words")]}, "must be one word"),
    ],
)
async def test_a_status_that_is_refused_is_logged_with_its_cause(node, caplog, status, cause):
    await reporting(node, status)
    assert (await node.prepare(await node.allocate("a"))).error == ""
    assert cause in caplog.text


async def test_an_update_for_a_deleted_claim_is_dropped_quietly(node, caplog):
    lab = await reporting(node, None)
    await node.prepare(claim := await node.allocate("a"))
    await node.api.delete("ResourceClaim", claim["metadata"]["name"])
    lab.plugin.update_status(lab.allocations[0], {"a": {"data": {"x": 1}}})
    await node.wait_until(lambda: [r.code for r in node.api.requests].count(404) >= 2)
    assert "cannot write" not in caplog.text


async def test_a_failure_that_nobody_foresaw_costs_only_that_write(node, caplog, monkeypatch):
    lab = await reporting(node, {"data": {"x": 1}})
    with monkeypatch.context() as patch:
        patch.setattr("nodeplug.plugin.dra.claims.status_writer.with_updates", lambda *_: 1 / 0)
        claim = await node.allocate("a")
        assert (await node.prepare(claim)).error == ""
        lab.plugin.update_status(lab.allocations[0], {"a": {"data": {"x": 2}}})
        await node.wait_until(lambda: caplog.text.count("ZeroDivisionError") == 2)
    lab.plugin.update_status(lab.allocations[0], {"a": {"data": {"x": 3}}})

    async def written():
        return await entries(node, claim) == [KEY | {"data": {"x": 3}}]

    await node.wait_until(written)


@pytest.mark.parametrize(("depth", "refused"), [(100, False), (101, True), (3000, True)])
async def test_data_that_a_record_could_not_give_back_is_refused(node, depth, refused):
    lab = await reporting(node, None)
    await node.prepare(await node.allocate("a"))
    data = functools.reduce(lambda inner, _: {"": inner}, range(depth), 1)
    refusal = pytest.raises(nodeplug.DriverError, match="100 deep")
    with refusal if refused else contextlib.nullcontext():
        lab.plugin.update_status(lab.allocations[0], {"a": {"data": data}})
