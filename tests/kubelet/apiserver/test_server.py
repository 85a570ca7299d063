"""What only the embedded API server does, and how it stands up to bad clients."""

import asyncio
import json
import os
import select
import ssl
import stat
import subprocess
import sys

import pytest

from nodeplug import ConfigError, ServeError
from nodeplug._lib.kube.client import ApiClient
from nodeplug.kubelet.apiserver import EmbeddedApiServer, RealApiServer
from tests.kubelet.apiserver.objects import device, resource_slice
from tools.waiting import eventually


async def connect(api):
    context = ssl.create_default_context(cadata=api.ca_pem)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return await asyncio.open_connection(api.host, api.port, ssl=context)


async def test_credentials_are_private_and_work(api, tmp_path):
    api.write_kubeconfig(tmp_path / "kubeconfig")
    api.write_service_account(tmp_path / "account")
    async with ApiClient.load(tmp_path / "kubeconfig") as client:
        assert await client.text("/readyz") == "ok"
    assert (
        (tmp_path / "account/token").read_text() == api.token != EmbeddedApiServer(tmp_path).token
    )
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()}
    assert modes == {0o600}


async def test_only_http_requests_are_logged(api, http):
    await api.create("ResourceSlice", resource_slice(metadata={"name": "a"}))
    await http.names()
    await http.put(resource_slice(device("Foo"), metadata={"name": "a"}))
    assert [(r.verb, r.kind, r.name, r.code, r.is_write) for r in api.requests] == [
        ("list", "ResourceSlice", "", 200, False),
        ("update", "ResourceSlice", "a", 422, True),
    ]
    assert "spec.devices[0].name" in api.requests[-1].message


async def test_callers_cannot_change_stored_objects(api):
    body = resource_slice(device(), metadata={"name": "a"})
    created = await api.create("ResourceSlice", body)
    for item in (body, created, *await api.list("ResourceSlice")):
        item["spec"]["devices"][0]["name"] = "changed"
    assert (await api.get("ResourceSlice", "a"))["spec"]["devices"] == [device()]


async def test_initial_events_end_with_a_bookmark(api, http):
    await api.create("ResourceSlice", resource_slice())
    async with http.watch(sendInitialEvents="true", resourceVersion="1") as next_event:
        assert (await next_event())[0] == "ADDED"
        type_, bookmark = await next_event()
        await api.delete_collection("ResourceSlice")
        assert (await next_event())[0] == "DELETED"
    assert type_ == "BOOKMARK"
    assert bookmark["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}


@pytest.mark.parametrize(
    ("fault", "on_resuming"), [("drop_watches", "DELETED"), ("expire_resource_versions", "ERROR")]
)
async def test_a_watch_can_be_made_to_miss_a_deletion(api, http, fault, on_resuming):
    await api.create("ResourceSlice", resource_slice())
    revision = await http.revision()
    async with http.watch(resourceVersion=revision) as next_event:
        getattr(api, fault)()
        await api.delete_collection("ResourceSlice")
        assert await next_event() is None
    async with http.watch(resourceVersion=revision) as next_event:
        assert (await next_event())[0] == on_resuming


async def test_a_watch_that_falls_too_far_behind_gets_410(api, http):
    async with http.watch(resourceVersion=await http.revision()) as next_event:
        for index in range(1001):
            await api.create("Node", {"metadata": {"name": f"node-{index}"}})
        assert (await next_event())[1]["code"] == 410


async def test_a_watch_ends_when_its_client_leaves(api, http):
    await api.create("ResourceSlice", resource_slice())
    async with http.watch() as next_event:
        await next_event()
        assert api.watches == 1
    await eventually(lambda: not api.watches)


async def test_stopping_leaves_no_task_despite_stuck_clients(api, http):
    before = asyncio.all_tasks()
    reader, writer = await connect(api)
    writer.write(b"POST /api/v1/nodes HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
    async with http.watch():
        await api.stop()
        assert asyncio.all_tasks() == before
    assert await reader.read() == b""
    writer.close()


@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"\0\1\2\r\n\r\n", b"400"), (b"GET / HTTP/1.1\r\nA: " + b"a" * 2**16, b"431")],
    ids=["garbage", "long head"],
)
async def test_what_is_not_http_is_refused(api, http, sent, status):
    reader, writer = await connect(api)
    writer.write(sent)
    assert (await reader.readline()).split()[1] == status
    writer.close()
    assert await http.names() == []


async def test_a_large_reply_is_whole_before_the_connection_closes(api):
    for index in range(40):
        metadata = {"name": f"node-{index}", "annotations": {"a": "b" * 200_000}}
        await api.create("Node", {"metadata": metadata})
    reader, writer = await connect(api)
    head = f"GET /api/v1/nodes HTTP/1.0\r\nAuthorization: Bearer {api.token}\r\n\r\n"
    writer.write(head.encode())
    _, body = (await reader.read()).split(b"\r\n\r\n")
    writer.close()
    assert len(json.loads(body)["items"]) == 40


async def test_a_port_that_was_taken_meanwhile_is_one_clear_error(api):
    await api.stop()
    async with await asyncio.start_server(lambda *_: None, api.host, api.port):
        with pytest.raises(ServeError, match="cannot listen on"):
            await api.start()


async def test_missing_programs_are_one_clear_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    with pytest.raises(ConfigError, match=r"etcd was not found.*KUBEBUILDER_ASSETS"):
        await RealApiServer(tmp_path).start()


async def test_a_program_that_exits_has_its_log_quoted(tmp_path, monkeypatch):
    scripts = {
        "etcd": "exec sleep 600",
        "kube-apiserver": '[ "$1" = --version ] && echo v1.34.0 && exit; echo unknown flag; exit 3',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    with pytest.raises(ServeError, match=r"exited with status 3.*unknown flag"):
        await RealApiServer(tmp_path / "api").start()


def test_a_program_ends_when_its_parent_is_killed(tmp_path):
    os.mkfifo(fifo := tmp_path / "held")
    parent = f"""
import pathlib
from nodeplug.kubelet.apiserver.real import ServerProgram
program = ServerProgram("sh", pathlib.Path({str(tmp_path)!r}))
program.start("-c", "exec sleep 60 >held")
print("started", flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", parent], **pipes) as process, fifo.open() as held:
        assert process.stdout.readline() == b"started\n"
        process.kill()
        assert select.select([held], [], [], 30)[0], "the program still holds the pipe"
