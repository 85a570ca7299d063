"""Nothing that a tenant writes costs more than that tenant's claim."""

import json
import tracemalloc

import msgspec
import pytest

from tests.plugin.dra.support import NAME, Lab, device, opaque, result

OTHER = "other.example.com"


class AnyConfig(Lab):
    Config = dict


def nested(depth):
    return msgspec.Raw(b'{"a":' + b"[" * depth + b"]" * depth + b"}")


@pytest.mark.parametrize("depth", [200, 960, 4000])
async def test_deep_parameters_fail_only_a_claim_that_has_them_for_us(node, depth):
    served = await node.serve_dra(lab := AnyConfig())
    theirs = await node.allocate("a", config=[opaque(nested(depth), driver=OTHER)])
    ours = await node.allocate("b", config=[opaque(nested(depth))])
    answers = await node.prepare(theirs, ours)
    assert answers[0].error == ""
    assert "invalid configuration: it is nested more than 100 deep" in answers[1].error
    await served.restart()
    assert not (await node.prepare(await node.allocate("b"))).error
    assert [answer.error for answer in await node.unprepare(theirs, ours)] == ["", ""]
    assert lab.calls[-1] == "unprepare a"


async def test_nothing_of_another_drivers_configuration_is_kept(node):
    await node.serve_dra(lab := AnyConfig())
    config = [opaque({"key": "theirs"}, driver=OTHER), opaque({"key": "ours"})]
    await node.prepare(await node.allocate("a", config=config))
    assert lab.allocations[0].claim["status"]["allocation"]["devices"]["config"] == config[1:]
    assert "theirs" not in next(node.records.glob("*.json")).read_text()


async def test_memory_does_not_grow_with_the_number_of_requests(node):
    names = [f"d{i}" for i in range(32)]
    await node.serve_dra(lab := AnyConfig(*map(device, names)))
    wide = [opaque({"a": [[]] * 3300}, requests=["r0"]) for _ in range(8)]
    claim = await node.allocate(*(result(n, f"r{i}") for i, n in enumerate(names)), config=wide)
    tracemalloc.start()
    try:
        assert not (await node.prepare(claim)).error
        held = lab.plugin.allocations()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(held) == 32
    assert kept < 4 << 20  # a copy of the claim for each request would take over 100 MiB


async def test_configuration_that_multiplies_with_the_requests_is_refused(node):
    names = [f"d{i}" for i in range(14)]
    await node.serve_dra(lab := AnyConfig(*map(device, names)))
    results = [result(name, f"r{i}") for i, name in enumerate(names)]
    config = [opaque({"a": "x" * 10_000})]
    refused = await node.prepare(await node.allocate(*results, config=config))
    assert "has over 128 KiB of configuration for this driver" in refused.error
    assert lab.calls == []
    assert not (await node.prepare(await node.allocate(*results[:13], config=config))).error


async def test_a_deep_claim_in_an_older_record_is_still_unprepared(node):
    served = await node.serve_dra(lab := AnyConfig())
    await node.prepare(claim := await node.allocate("a", config=[opaque({"a": "here"})]))
    await served.stop()
    (record,) = node.records.glob("*.json")
    assert json.loads(record.read_text())["requests"][0]["config"] == {"a": "here"}
    record.write_text(record.read_text().replace('"here"', "[" * 985 + "]" * 985))
    await served.start()
    assert [held.devices[0].id for held in lab.plugin.allocations()] == ["a"]
    assert not (await node.unprepare(claim)).error
    assert (lab.calls[-1], lab.allocations[-1].config) == ("unprepare a", None)


DAMAGE = {
    "deep": lambda path: path.write_text("[" * 200_000),
    "deep field": lambda path: path.write_text('{"version":1,"a":' + "[" * 200_000),
    "directory": lambda path: path.mkdir(),
    "loop": lambda path: path.symlink_to(path.name),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("directory", ["claims", "stuck"])
async def test_no_state_file_ends_the_driver_or_fails_other_claims(node, directory, damage):
    (state := node.root / "plugins" / NAME / directory).mkdir(parents=True)
    DAMAGE[damage](state / "0123456789abcdef.json")
    await node.serve_dra(Lab())
    assert not (await node.prepare(await node.allocate("a"))).error
