import pytest

from nodeplug import ConfigError
from nodeplug.kubelet.apiserver import ApiError, EmbeddedApiServer
from tests.kubelet.apiserver import cases
from tests.kubelet.apiserver.http import Http
from tests.kubelet.apiserver.objects import claim, device, resource_slice


async def test_every_case_gets_the_status_that_kubernetes_gives(tmp_path):
    async with EmbeddedApiServer(tmp_path, gates=cases.ALL_GATES) as api, Http(api) as http:
        statuses = {name: (await cases.verdict(http, name))[0] for name in cases.CASES}
    assert statuses == {name: status for name, (_, status) in cases.CASES.items()}


async def test_a_refusal_names_the_field(api):
    with pytest.raises(ApiError) as caught:
        await api.create("ResourceSlice", resource_slice(device("Foo"), metadata={"name": "a"}))
    assert caught.value.message == (
        'ResourceSlice.resource.k8s.io "a" is invalid: '
        'spec.devices[0].name: Invalid value: "Foo": must be a lowercase RFC 1123 label'
    )


@pytest.mark.parametrize(
    ("sent", "kept"),
    [("1024Mi", "1Gi"), ("1.5Gi", "1536Mi"), (1000, "1k"), (0.5, "500m"), ("1.2e4", "12e3")],
)
async def test_quantities_are_rewritten(api, sent, kept):
    created = await api.create("ResourceSlice", cases.memory(sent))
    assert created["spec"]["devices"][0]["capacity"] == {"memory": {"value": kept}}


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, False), ({"gates": {"DRADeviceTaints": True}}, True), ({"minor": 36}, True)],
)
async def test_a_gated_field_is_dropped_without_a_warning(tmp_path, options, kept):
    async with EmbeddedApiServer(tmp_path, **options) as api, Http(api) as http:
        reply = await http.post(cases.taints())
    assert ("taints" in reply.json()["spec"]["devices"][0]) == kept
    assert "Warning" not in reply.headers


async def test_any_device_field_can_be_dropped(api):
    api.dropped_device_fields.add("capacity")
    assert (await api.create("ResourceSlice", cases.memory(1)))["spec"]["devices"] == [device()]


def test_a_gate_that_the_version_lacks_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="has no DRA feature gate DRADeviceTaints"):
        EmbeddedApiServer(tmp_path, minor=32, gates={"DRADeviceTaints": True})


def tainted(count):
    taint = {"key": "a", "effect": "None"}
    return resource_slice(*(device(f"foo-{i}", taints=[taint]) for i in range(count)))


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (tainted(64), 201),
        (tainted(65), 422),
        (cases.taints(16), 201),
        (cases.taints(17), 422),
        (cases.counters(32), 201),
        (cases.counters(1, 1), 422),
        (cases.attribute(ints=list(range(48))), 201),
        (cases.attribute(ints=list(range(49))), 422),
    ],
)
async def test_newer_versions_have_other_limits(tmp_path, body, status):
    gates = {"DRAListTypeAttributes": True}
    async with EmbeddedApiServer(tmp_path, minor=36, gates=gates) as api, Http(api) as http:
        assert (await http.post(body)).status_code == status


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({"minor": 31}, []),
        ({"minor": 32}, ["v1beta1"]),
        ({"minor": 33}, ["v1beta2", "v1beta1"]),
        ({"minor": 34}, ["v1"]),
        ({"dra": False}, []),
    ],
)
async def test_each_release_serves_its_versions(tmp_path, options, served):
    async with EmbeddedApiServer(tmp_path, **options) as api, Http(api) as http:
        groups = (await http.get("/apis")).json()["groups"]
        dra = [group for group in groups if group["name"] == "resource.k8s.io"]
        assert [v["version"] for group in dra for v in group["versions"]] == served
        for version in ("v1", "v1beta2", "v1beta1"):
            reply = await http.get(f"/apis/resource.k8s.io/{version}/resourceslices")
            assert reply.status_code == (200 if version in served else 404)
        assert (await http.get("/version")).json()["minor"] == str(options.get("minor", 34))


async def test_v1beta1_has_its_own_shape_on_the_wire(tmp_path):
    async with EmbeddedApiServer(tmp_path, minor=32) as api, Http(api) as http:
        sent = await http.create(cases.attribute(int=1))
        stored = await api.get("ResourceSlice", sent["metadata"]["name"])
        served = (await http.get(http.path(await api.create("ResourceClaim", claim())))).json()
    assert sent["spec"]["devices"] == [device(basic={"attributes": {"a": {"int": 1}}})]
    assert stored["spec"]["devices"] == [device(attributes={"a": {"int": 1}})]
    assert served["spec"]["devices"]["requests"][0]["deviceClassName"] == "foo"


@pytest.mark.parametrize("form", ["{}.0.0", "1.0.0-rc.{}"])
async def test_version_numbers_must_fit_in_64_bits_from_1_38(tmp_path, form):
    async def status(minor, number):
        body = resource_slice(device(attributes={"v": {"version": form.format(number)}}))
        async with EmbeddedApiServer(tmp_path, minor=minor) as api, Http(api) as http:
            return (await http.post(body)).status_code

    statuses = [await status(37, 2**64), await status(38, 2**64 - 1), await status(38, 2**64)]
    assert statuses == [201, 201, 422]


async def test_a_number_that_go_cannot_hold_is_not_stored(http):
    """Not compared, as kube-apiserver 1.34 hangs up instead of saying so."""
    assert (await http.post_parameters(b'{"a":1e999}')).status_code == 422
