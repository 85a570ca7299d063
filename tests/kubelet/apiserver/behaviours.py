"""What clients rely on. Each function runs against the embedded API server and a real one."""

import asyncio

import msgspec
import pytest

from nodeplug.kubelet.apiserver import ApiError
from tests.kubelet.apiserver.objects import (
    allocated,
    claim,
    condition,
    device,
    device_status,
    nested,
    pool,
    request,
    resource_slice,
    result,
)
from tests.kubelet.apiserver.protobuf import envelope, field, message

BEHAVIOURS = []


def behaviour(function):
    BEHAVIOURS.append(function)
    return function


def named(name, labels=None, **spec):
    return resource_slice(metadata={"name": name, "labels": labels}, **spec)


def outcome(reply):
    return reply.status_code, reply.json()["reason"]


@behaviour
async def a_token_is_needed(api, http):
    for authorization in ("", "Bearer wrong", api.token):
        for path in ("/version", http.slices):
            reply = await http.get(path, headers={"Authorization": authorization})
            assert outcome(reply) == (401, "Unauthorized")
    # As the official Python client writes it.
    assert (await http.get("/version", headers={"Authorization": f"bearer {api.token}"})).is_success


@behaviour
async def names_are_generated_and_unique(api, http):
    created = await http.create(resource_slice(metadata={"generateName": "a" * 70}))
    name = created["metadata"]["name"]
    assert (len(name), name[:58]) == (63, "a" * 58)
    assert outcome(await http.post(named(name))) == (409, "AlreadyExists")


@behaviour
async def updates_check_version_and_uid(api, http):
    first = await http.create(named("a"))
    assert (await http.put(first)).json()["metadata"] == first["metadata"]
    changed = {**first, "spec": {**first["spec"], "devices": [device()]}}
    assert (await http.put(changed)).json()["metadata"]["generation"] == 2
    assert outcome(await http.put(changed)) == (409, "Conflict")
    assert (await http.put({**changed, "metadata": {"name": "a", "uid": "x"}})).status_code == 409
    assert (await http.put(named("a"))).status_code == 200
    assert outcome(await http.put(named("b"))) == (404, "NotFound")


@behaviour
async def some_fields_are_immutable(api, http):
    await http.create(named("a"))
    for change in ({"driver": "b.ai"}, {"nodeName": "node-2"}, {"pool": pool(name="b")}):
        assert outcome(await http.put(named("a", **change))) == (422, "Invalid")
    created = await http.create(claim())
    assert (await http.put(claim(created["metadata"], requests=[request("b")]))).status_code == 422
    created = (await http.put({**created, "status": allocated()}, "/status")).json()
    moved = {**created, "status": allocated(result(device="foo-1"))}
    assert (await http.put(moved, "/status")).status_code == 422


@behaviour
async def deletion_checks_preconditions(api, http):
    created = await http.create(named("a"))
    meta = created["metadata"]
    for wrong in ({"uid": "other"}, {"resourceVersion": "1"}):
        assert outcome(await http.delete(created, preconditions=wrong)) == (409, "Conflict")
    right = {"uid": meta["uid"], "resourceVersion": meta["resourceVersion"]}
    assert (await http.delete(created, preconditions=right)).status_code == 200
    assert outcome(await http.delete(created)) == (404, "NotFound")


@behaviour
async def a_finalizer_delays_deletion(api, http):
    created = await http.create(claim({"name": "a", "finalizers": ["example.ai/keep"]}))
    await http.delete(created)
    assert (await api.get("ResourceClaim", "a"))["metadata"]["deletionTimestamp"]
    await http.patch(created, "merge-patch+json", {"metadata": {"finalizers": None}})
    assert await api.get("ResourceClaim", "a") is None


@behaviour
async def status_is_written_apart(api, http):
    created = await http.create({**claim(), "status": allocated()})
    assert created["status"] == {}
    assert (await http.put({**created, "status": allocated()})).json()["status"] == {}
    status = allocated(devices=[device_status(conditions=[condition(message="m")])])
    created["metadata"] = {"name": created["metadata"]["name"]}
    assert (await http.put({**created, "status": status}, "/status")).json()["status"] == status
    cleared = {**created, "status": {"devices": status["devices"]}}
    assert (await http.put(cleared, "/status")).json()["status"] == {}


@behaviour
async def lists_are_selected(api, http):
    await http.create(named("a", {"x": "1"}))
    await http.create(named("b", {"x": "2", "y": ""}, driver="b.ai"))
    await http.create(named("c", nodeName=None, allNodes=True))
    for selector, names in {
        "spec.driver=example.ai": "ac",
        "spec.driver==example.ai,spec.nodeName=node-1": "a",
        "spec.nodeName=": "c",
        "metadata.name!=b": "ac",
    }.items():
        assert await http.names(fieldSelector=selector) == list(names)
    for selector, names in {
        "x=1": "a",
        "x!=1": "bc",
        "x": "ab",
        "!x": "c",
        "y=": "b",
        "x in (1, 2),!y": "a",
        "x notin (1)": "bc",
    }.items():
        assert await http.names(labelSelector=selector) == list(names)
    for bad in (
        {"fieldSelector": "spec.colour=red"},
        {"fieldSelector": "x"},
        {"labelSelector": "x in"},
    ):
        assert outcome(await http.get(http.slices, params=bad)) == (400, "BadRequest")
    await http.request("DELETE", http.slices, params={"fieldSelector": "spec.nodeName=node-1"})
    assert await http.names() == ["c"]


@behaviour
async def a_watch_follows_its_selection(api, http):
    revision = await http.revision()
    await http.create(named("a", {"x": "1"}))
    async with http.watch(resourceVersion=revision, labelSelector="x") as next_event:
        await http.create(named("unselected"))
        for labels in ({"x": "2"}, {}, {"x": "3"}):
            await http.put(named("a", labels))
        await http.delete(named("a"))
        events = [await next_event() for _ in range(5)]
    assert [type_ for type_, _ in events] == ["ADDED", "MODIFIED", "DELETED", "ADDED", "DELETED"]
    revisions = [int(item["metadata"]["resourceVersion"]) for _, item in events]
    assert revisions == sorted(set(revisions))


@behaviour
async def a_watch_without_a_version_starts_with_what_exists(api, http):
    await http.create(named("a"))
    async with http.watch(timeoutSeconds=1, fieldSelector="metadata.name=a") as next_event:
        assert (await next_event())[0] == "ADDED"
        assert await next_event() is None


@behaviour
async def patches_apply(api, http):
    created = await http.create(
        resource_slice(device(), metadata={"name": "a", "labels": {"x": "1"}})
    )
    patch = {"metadata": {"labels": {"x": None, "y": "2"}}}
    reply = await http.patch(created, "merge-patch+json", patch)
    assert reply.json()["metadata"]["labels"] == {"y": "2"}

    operations = [
        {"op": "test", "path": "/metadata/labels/y", "value": "2"},
        {"op": "move", "from": "/metadata/labels/y", "path": "/metadata/labels/a.b~1c"},
        {"op": "copy", "from": "/spec/devices/0", "path": "/spec/devices/-"},
        {"op": "replace", "path": "/spec/devices/0/name", "value": "foo-1"},
    ]
    patched = (await http.patch(created, "json-patch+json", operations)).json()
    assert patched["metadata"]["labels"] == {"a.b/c": "2"}
    assert patched["spec"]["devices"] == [device("foo-1"), device("foo-0")]
    assert (await http.patch(created, "json-patch+json", operations)).status_code == 422

    for patch, finalizers in (
        ({"finalizers": ["a.b/c"]}, {"a.b/c"}),
        ({"finalizers": ["a.b/d"]}, {"a.b/c", "a.b/d"}),
        ({"$deleteFromPrimitiveList/finalizers": ["a.b/c", "a.b/d"]}, set()),
    ):
        reply = await http.patch(created, "strategic-merge-patch+json", {"metadata": patch})
        assert set(reply.json()["metadata"].get("finalizers", ())) == finalizers
    stale = {"metadata": {"resourceVersion": created["metadata"]["resourceVersion"]}}
    assert (await http.patch(created, "merge-patch+json", stale)).status_code == 409
    assert (await http.patch(created, "json", {})).status_code == 415


@behaviour
async def drivers_apply_device_status_side_by_side(api, http):
    created = await http.create(claim())
    status = allocated(result(), result(device="foo-1"))
    await http.put({**created, "status": status}, "/status")

    async def apply(manager, *devices):
        body = claim({"name": created["metadata"]["name"]}) | {"status": {"devices": devices}}
        del body["spec"]
        reply = await http.patch(created, "apply-patch+yaml", body, "/status", fieldManager=manager)
        return {entry["device"]: entry.get("data") for entry in reply.json()["status"]["devices"]}

    assert await apply("a", device_status(data={"n": 1})) == {"foo-0": {"n": 1}}
    assert await apply("b", device_status(device="foo-1")) == {"foo-0": {"n": 1}, "foo-1": None}
    assert await apply("a", device_status()) == {"foo-0": None, "foo-1": None}
    assert await apply("a") == {"foo-1": None}


@behaviour
async def unknown_fields_are_reported(api, http):
    body = resource_slice(device(colour="red"))
    warning = (await http.post(body)).headers["Warning"]
    assert warning == r'299 - "unknown field \"spec.devices[0].colour\""'
    assert "Warning" not in (await http.post(body, fieldValidation="Ignore")).headers
    assert outcome(await http.post(body, fieldValidation="Strict")) == (400, "BadRequest")


@behaviour
async def opaque_parameters_are_limited_only_by_their_bytes(api, http):
    cases = [
        (nested(5118), 201),
        (nested(5119), 422),
        (b'{"a":"%b"}' % (b"&" * 10232), 201),
        (b'{"a":%b1}' % (b" " * 10240), 422),
        (b'{"a":"\\ud800 \xff","a":1%b}' % (b"0" * 300), 201),
        (b'{"a":[1,]}', 400),
        (b'{"a":[1}]', 400),
        (b'{"a":01}', 400),
        (b'{"a":"\\x"}', 400),
        (nested(3000).replace(b"[]", b"[:]"), 400),
    ]
    replies = [await http.post_parameters(each, f"c{i}") for i, (each, _) in enumerate(cases)]
    assert [reply.status_code for reply in replies] == [status for _, status in cases]
    assert nested(5118) in (await http.get(http.claims)).content
    deep, *others = await api.list("ResourceClaim")
    assert len(others) == 2
    status = allocated(devices=[device_status(data=msgspec.Raw(nested(5118)))])
    updated = await api.update_status("ResourceClaim", deep | {"status": status})
    assert updated["status"]["devices"][0]["data"] == status["devices"][0]["data"]
    assert await api.delete("ResourceClaim", "c0")


@behaviour
async def opaque_parameters_are_stored_and_compared_as_bytes(api, http):
    # What was stored, how JSON shows it, and the verdicts on a PUT of it decoded, and on a patch.
    for index, (sent, shown, verdicts) in enumerate(
        [
            (b'{"b":"x y","a":1}', b'{"b":"x y","a":1}', (200, 200)),
            (rb'{"a":"1\u00262"}', rb'{"a":"1\u00262"}', (422, 200)),
            (b'{"a":0.000001}', b'{"a":0.000001}', (422, 200)),
            (b'{"a": "x y"}', b'{"a":"x y"}', (422, 422)),
            (
                '{"a":"<&>é\u2028"}'.encode(),
                rb'{"a":"\u003c\u0026\u003e%b\u2028"}' % "é".encode(),
                (200, 422),
            ),
        ]
    ):
        created = (await http.post_parameters(sent, f"c{index}")).json()
        path = http.path(created)
        stored = field((await http.protobuf("GET", path)).content[4:], 2)
        opaque = field(stored, 2, 1, 3, 2)
        assert field(opaque, 1, 2, 1) == sent

        # As the scheduler allocates.
        device = message(*enumerate(result().values(), 1))
        devices = message((1, device), (2, message((1, "FromClaim"), (3, opaque))))
        status = message((1, message((1, devices))))
        body = envelope("ResourceClaim", message((1, field(stored, 1)), (3, status)))
        reply = await http.protobuf("PUT", f"{path}/status", body)
        assert (await http.protobuf("PUT", f"{path}/status", reply.content)).status_code == 200

        read = await http.get(path)
        assert read.content.count(b'"parameters":' + shown) == 2
        put = await http.request("PUT", f"{path}/status", content=msgspec.json.encode(read.json()))
        patch = {"status": {"devices": [device_status()]}}
        patched = await http.patch(created, "merge-patch+json", patch, "/status")
        assert (put.status_code, patched.status_code) == verdicts, sent


@behaviour
async def a_refusal_comes_in_protobuf_too(api, http):
    reply = await http.protobuf("GET", f"{http.claims}/none")
    status = field(reply.content[4:], 2)
    assert (reply.status_code, field(status, 4), field(status, 6)) == (404, b"NotFound", 404)


@behaviour
async def a_dry_run_changes_nothing(api, http):
    assert (await http.post(named("a"), dryRun="All")).status_code == 201
    created = await http.create(named("b"))
    assert (await http.delete(created, dryRun=["All"])).status_code == 200
    assert await http.names() == ["b"]


@behaviour
async def a_large_body_is_refused(api, http):
    reply = await http.post(resource_slice(device("a" * 3 * 2**20)))
    assert outcome(reply) == (413, "RequestEntityTooLarge")


@behaviour
async def python_callers_read_write_and_wait(api, http):
    created = await api.create("ResourceClaim", claim({"name": "a", "namespace": "team"}))
    assert await api.get("ResourceClaim", "a") is None
    updated = await api.update_status("ResourceClaim", {**created, "status": allocated()})
    assert await api.list("ResourceClaim") == [updated]
    with pytest.raises(ApiError) as caught:
        await api.update("ResourceClaim", created)
    assert (caught.value.status, caught.value.reason) == (409, "Conflict")
    assert [await api.delete("ResourceClaim", "a", "team") for _ in range(2)] == [True, False]

    waiting = asyncio.create_task(api.wait_for("ResourceSlice", lambda found: len(found) == 2))
    await http.create(named("a"))
    await http.create(named("b"))
    assert [item["metadata"]["name"] for item in await waiting] == ["a", "b"]


@behaviour
async def a_restart_keeps_objects_and_expires_versions(api, http):
    revision = await http.revision()
    created = await http.create(named("a"))
    await http.create(named("b"))
    await api.stop()
    with pytest.raises(ApiError) as caught:
        await api.list("ResourceSlice")
    assert caught.value.status == 0
    await api.start()
    assert (await http.get(http.path(created))).json() == created
    async with http.watch(resourceVersion=revision) as next_event:
        type_, status = await next_event()
    assert (type_, status["code"], status["reason"]) == ("ERROR", 410, "Expired")
