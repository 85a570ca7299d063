"""Mutated records and CDI specs: each is refused cleanly, or is fit for use.

For a longer run: FUZZ_ROUNDS=1000000 pytest tests/plugin/dra/test_fuzz.py --timeout 0
"""

import contextlib
import json
import os
import random

import pytest
import yaml

from nodeplug import DriverError
from nodeplug._lib.cdi.registry import Registry
from nodeplug._lib.cdi.spec import CdiError, parse_spec
from nodeplug.kubelet.apiserver import codec
from nodeplug.kubelet.apiserver.codec import Canonicalizer
from nodeplug.kubelet.apiserver.schema import schema
from nodeplug.plugin.dra.claims import records, transitions
from nodeplug.plugin.dra.claims.claim_message import with_status
from nodeplug.plugin.dra.claims.service import _devices
from tests.fuzzing import ODD, mutate_bytes, mutate_values
from tests.plugin.dra.support import NAME, STORED

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 600))
RECORD = json.loads(STORED.read_text())
CANONICAL = Canonicalizer(schema("v1"), {}).message(RECORD["claim"], "ResourceClaim")
IN_PROTOBUF = codec.encode(CANONICAL, "ResourceClaim", schema("v1"))[4:]
VALUES = [None, True, -1, 2**70, 1e308, "", "/", "\0", "\ud800", "x" * 5000, [], [[]], {}, {"": {}}]
SPLICES = [b"", b"\xff", b"\0", b'"', b"[" * 400, b"&a ", b"*a", b"!!int ", b"!!timestamp ", b"? "]


def mutants(document, dump, rounds):
    chance = random.Random(0)
    for _ in range(rounds):
        value = document
        if chance.random() < 0.75:
            value = mutate_values(chance, value, dict.fromkeys(ODD, VALUES), losing=0.1)
        data = dump(value).encode()
        yield mutate_bytes(chance, data, SPLICES, repeats=1) if chance.random() < 0.3 else data


def test_records():
    outcomes = set()
    for data in mutants(RECORD, json.dumps, ROUNDS):
        try:
            record = records.decode(data, RECORD["uid"])
        except records.Damaged:
            outcomes.add("damaged")
            continue
        outcomes.add("read")
        assert records.decode(records.encode(record), record.uid) == record
        assert len(_devices(record)) == len(record.results)
        transitions.is_current(record, RECORD["claim"], NAME)
        with contextlib.suppress(DriverError):
            with_status(IN_PROTOBUF, record, NAME)
    assert outcomes == {"damaged", "read"}


@pytest.mark.parametrize("field", ["request", "driver", "pool", "device", "shareID"])
def test_a_result_with_an_ill_typed_field_is_damage(field):
    record = json.loads(STORED.read_text())
    record["requests"][0]["grants"][0]["result"][field] = {"": {}}
    with pytest.raises(records.Damaged, match=field):
        records.decode(json.dumps(record).encode(), record["uid"])


def test_cdi_specs(tmp_path):
    accepted = 0
    for suffix, dump, rounds in (("json", json.dumps, ROUNDS), ("yaml", yaml.dump, ROUNDS // 20)):
        for data in mutants(RECORD["spec"], dump, rounds):
            with contextlib.suppress(CdiError):
                parse_spec(data)
                accepted += 1
                (tmp_path / f"spec.{suffix}").write_bytes(data)
                registry = Registry.load([tmp_path])
                assert registry.names
                registry.resolve(registry.names)
        (tmp_path / f"spec.{suffix}").unlink()
    assert 0 < accepted < ROUNDS
