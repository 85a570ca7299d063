"""The file of `--claim`."""

import pytest
import yaml

from nodeplug.check.claim_file import with_claim_file
from nodeplug.check.errors import UsageError
from nodeplug.check.options import CheckOptions
from tests.check.broken import DRIVER
from tests.check.faults import ANY_DEVICE, DEVICE, DRA, PATIENT, check
from tests.kubelet.scheduler.manifests import claim, pod, request, template, thing

GOOD = {"opaque": {"driver": DRIVER, "parameters": {"kind": "FooConfig"}}}
BAD = {"opaque": {"driver": DRIVER, "parameters": {"kind": "Other"}}}
CHECKS = ["dra.prepare", "dra.manifest"]


def wanting(name, *selectors, **more):
    return request(name, *selectors, deviceClassName=DRIVER, **more)


def read(scratch, *objects):
    (path := scratch / "claim.yaml").write_text(yaml.safe_dump_all(objects))
    options = with_claim_file(CheckOptions((), PATIENT, ()), path)
    return {key: getattr(options, key) for key in ("claim", "manifest", "no_manifest")}


async def verdicts(scratch, *objects, **more):
    options = read(scratch, *objects)
    report = await check(scratch, DRA, "needs-configuration", CHECKS, **options, **more)
    return [result.status for result in report.checks], report["dra.manifest"].detail


async def test_a_device_plugin_is_told_that_it_was_not_used(scratch):
    report = await check(scratch, DEVICE, "none", ["start.registers"], **read(scratch, ANY_DEVICE))
    assert report.notes == ("--claim was not used, as the program does not use DRA",)


TWO = [{**GOOD, "requests": [name]} for name in "ab"]


@pytest.mark.parametrize(
    "objects",
    [
        [thing("DeviceClass", "any", {"config": [GOOD]})],
        [{"kind": "List", "items": [claim(wanting("a"), config=[GOOD])]}],
        [template(wanting("a"), wanting("b"), config=TWO), pod(template="t")],
        [claim(wanting("a"), config=[GOOD])],
    ],
    ids=["class", "list", "two sets", "one set"],
)
async def test_its_configuration_reaches_every_check_and_its_claims_run(scratch, objects):
    assert await verdicts(scratch, *objects) == (["pass", "pass"], "it prepared 1 claim")


async def test_each_claim_is_run_with_its_own_configuration(scratch):
    claims = [claim(wanting("a"), name=n, config=[c]) for n, c in (("one", GOOD), ("two", BAD))]
    statuses, detail = await verdicts(scratch, *claims)
    assert (statuses, "prepare of two" in detail) == (["pass", "fail"], True)


@pytest.mark.parametrize(("config", "status"), [(TWO, "fail"), ([GOOD], "warn")])
async def test_a_claim_that_cannot_be_met_says_why(scratch, config, status):
    impossible = claim(wanting("a"), wanting("b", "device.driver == 'x'"), config=config)
    statuses, detail = await verdicts(scratch, impossible)
    assert statuses == ["pass", status]
    assert "match `device.driver == 'x'`" in detail


async def test_only_the_chosen_devices_are_allocated(scratch):
    both = claim(wanting("a"), wanting("b"), config=TWO)
    statuses, detail = await verdicts(scratch, both, devices=("foo-1",))
    assert (statuses, "not for all at once" in detail) == (["pass", "fail"], True)


async def test_a_file_that_only_carries_parameters_says_so(scratch):
    statuses, detail = await verdicts(
        scratch, claim(wanting("a"), config=[GOOD]), thing("Service", "s", {}, "v1")
    )
    assert (statuses, "the kind Service is not modelled" in detail) == (["pass", "skip"], True)


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([ANY_DEVICE, thing("Service", "s", {}, "v1")], "Service"),
        ([pod()], "holds no claim"),
        ([thing("StatefulSet", "s", {}, "apps/v1")], "StatefulSet is not modelled"),
        ([thing("ResourceClaimTemplat", "t", {})], "ResourceClaimTemplat is not modelled"),
    ],
)
def test_any_other_manifest_that_cannot_be_run_is_refused(scratch, objects, cause):
    with pytest.raises(UsageError, match=cause):
        read(scratch, *objects)


CLAIM = """\
kind: Namespace
---
kind: ResourceClaimTemplate
spec:
  spec:
    devices:
      config:
        - opaque: {driver: example.ai, parameters: {mode: fast}}
"""


def read_claim(path):
    return with_claim_file(CheckOptions((), PATIENT, ()), path).claim


@pytest.mark.parametrize(
    "data",
    [
        b"mode: fast\n",
        b"\xef\xbb\xbf---\r\nmode: fast\r\n---\r\n",
        b'{\n\t"mode": "fast"\n}',
        '{"mode": "fast"}'.encode("utf-16"),
        "mode: fast".encode("utf-16"),
        CLAIM.encode(),
        CLAIM.replace("Template", "").replace("  spec:\n", "").encode(),
    ],
)
def test_a_claim_file_as_people_save_it(tmp_path, data):
    (path := tmp_path / "claim").write_bytes(data)
    assert read_claim(path) == {"mode": "fast"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "exactly one"),
        (b"- a list", "exactly one"),
        (b"kind: ResourceClaim\nspec: 1", "has no metadata.name"),
        (b"a: [", "neither YAML nor JSON"),
        (b"\xff\x00\xfe", "neither YAML nor JSON"),
        pytest.param(b" " * (2 << 20), "larger than", id="huge"),
    ],
)
def test_a_bad_claim_file_is_named(tmp_path, data, cause):
    (path := tmp_path / "claim").write_bytes(data)
    with pytest.raises(UsageError, match=f"{path}.*{cause}"):
        read_claim(path)
