"""A Config that is one of several kinds."""

import dataclasses

import msgspec
import pytest

import nodeplug
from nodeplug.plugin.dra.claims.config import ConfigSchema
from tests.plugin.dra.support import Lab, opaque, raw, result


class Gpu(msgspec.Struct, tag_field="kind", tag="GpuConfig"):
    slice: str = "Short"


class Mig(msgspec.Struct, tag_field="kind", tag="MigConfig"):
    profile: str = "1g"


async def test_entries_of_one_kind_merge_and_another_kind_replaces_them(node):
    lab = Lab()
    lab.Config = Gpu | Mig
    await node.serve_dra(lab)
    config = [
        opaque({"kind": "GpuConfig", "slice": "Long"}),
        opaque({"kind": "GpuConfig"}, requests=["a"]),
        opaque({"kind": "MigConfig"}, requests=["b"]),
    ]
    claim = await node.allocate(result("a", "a"), result("b", "b"), config=config)
    assert (await node.prepare(claim)).error == ""
    assert [allocation.config for allocation in lab.allocations] == [Gpu("Long"), Mig()]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({}, "`$.kind` must be one of 'GpuConfig', 'MigConfig'"),
        ({"kind": ["secret"]}, "`$.kind` must be one of"),
        ({"kind": "MigConfig", "slice": "secret"}, "unknown field 'slice'"),
    ],
)
def test_a_tenant_is_told_the_kinds_and_their_fields(parameters, cause):
    with pytest.raises(nodeplug.PrepareError) as raised:
        ConfigSchema(Gpu | Mig).parse(raw(parameters), "it")
    assert cause in str(raised.value)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("other", [int, dataclasses.make_dataclass("Plain", [])])
def test_every_member_must_be_tagged(other):
    with pytest.raises(nodeplug.DriverError, match="Config"):
        ConfigSchema(Gpu | other)
