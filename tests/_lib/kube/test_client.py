"""The client and its credentials, against the embedded API server and against canned answers."""

import asyncio
import contextlib
import json
import os
import select
from urllib.parse import parse_qsl, urlsplit

import pytest
import yaml

from nodeplug._lib.kube import client as client_module
from nodeplug._lib.kube import credentials
from nodeplug._lib.kube.client import ApiClient, resource_version
from nodeplug._lib.kube.errors import ApiError, DraUnavailable
from nodeplug.errors import ConfigError
from nodeplug.kubelet.apiserver import EmbeddedApiServer
from nodeplug.plugin.dra.cluster import Cluster


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
async def api(tmp_path, request):
    async with EmbeddedApiServer(tmp_path / "api", **getattr(request, "param", {})) as server:
        server.write_kubeconfig(tmp_path / "config")
        yield server


@pytest.fixture
async def client(api, tmp_path):
    async with ApiClient.load(tmp_path / "config", timeout=60) as loaded:
        yield loaded


def as_user(tmp_path, **user):
    config = yaml.safe_load((tmp_path / "config").read_text())
    config["users"][0]["user"] = user
    (tmp_path / "config").write_text(yaml.dump(config))
    return ApiClient.load(tmp_path / "config", timeout=60)


def use(client):
    return client.collection("v1", "nodes").list()


@contextlib.asynccontextmanager
async def answering(reply, timeout=60):
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            request = await reader.readuntil(b"\r\n\r\n")
            writer.write(reply(request) if callable(reply) else reply)
            await reader.read()

    async def nobody(refused):
        return ""

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with ApiClient(credentials.Connection(url, None, nobody), timeout=timeout) as client:
            yield client


@pytest.mark.parametrize(
    ("api", "version"),
    [({"minor": 32}, "v1beta1"), ({"minor": 33}, "v1beta2"), ({"minor": 34}, "v1")],
    indirect=["api"],
)
async def test_every_verb_works_on_v1_objects(api, client, version, monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE_SIZE", 2)
    assert await resource_version(client) == version
    slices = client.collection(f"resource.k8s.io/{version}", "resourceslices")
    devices = [{"name": "d", "attributes": {"text": {"string": "a\u2028b"}}}]
    pool = {"name": "p", "resourceSliceCount": 1}
    spec = {"driver": "x.io", "nodeName": "n", "pool": pool, "devices": devices}
    for name in "abc":
        await slices.create({"kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec})
    listing = await slices.list(fields="spec.driver=x.io")
    assert [item["spec"]["devices"] for item in listing.items] == [devices] * 3
    await slices.patch("a", {"metadata": {"labels": {"k": "v"}}})
    for stale in (slices.update(listing.items[0]), slices.delete("a", uid="another")):
        with pytest.raises(ApiError) as refusal:
            await stale
        assert (refusal.value.status, refusal.value.passing) == (409, False)
    await slices.delete("b")
    await slices.delete_all(fields="spec.nodeName=n")
    async with contextlib.aclosing(slices.watch(listing.version)) as watch:
        events = [await anext(watch) for _ in range(4)]
    assert [kind for kind, _ in events] == ["MODIFIED", "DELETED", "DELETED", "DELETED"]
    assert events[0][1]["spec"]["devices"] == devices
    api.expire_resource_versions()
    with pytest.raises(ApiError, match="410"):
        await anext(slices.watch(listing.version))


@pytest.mark.parametrize(
    ("api", "advice"),
    [
        ({"minor": 29}, "1.32 or newer"),
        ({"minor": 33, "dra": False}, "v1beta1=true and --feature-gates"),
        ({"minor": 38, "dra": False}, r"with --runtime-config=resource.k8s.io/v1=true\W*$"),
    ],
    indirect=["api"],
)
async def test_a_server_without_dra_is_explained(client, advice):
    with pytest.raises(DraUnavailable, match=advice):
        await resource_version(client)


async def test_a_version_that_is_no_longer_served_is_not_a_missing_claim(client):
    cluster = Cluster(client)
    cluster._version = "v1beta1"
    with pytest.raises(ApiError) as refusal:
        await cluster.claim("default", "mine")
    assert refusal.value.passing
    assert await cluster.claim("default", "mine") is None


async def test_a_busy_server_says_when_to_return():
    reply = b"HTTP/1.1 429 Busy\r\nRetry-After: 7\r\nContent-Length: 5\r\n\r\nlater"
    async with answering(reply) as client:
        with pytest.raises(ApiError, match="later") as refusal:
            await use(client)
    assert (refusal.value.retry_after, refusal.value.passing) == (7, True)


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"])
async def test_a_silent_server_meets_the_deadline(reply):
    async with answering(reply, timeout=0.02) as client:
        for call in (use(client), anext(client.collection("v1", "nodes").watch("1", seconds=0))):
            with pytest.raises(ApiError, match="did not answer in time"):
                await call


async def test_a_rotated_service_account_token_is_used_at_once(api, tmp_path, monkeypatch):
    api.write_service_account(tmp_path / "account")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path / "account")
    for name, value in api.in_cluster_environment.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "account/token").write_text("expired")
    async with ApiClient.load() as client:
        with pytest.raises(ApiError, match="401"):
            await use(client)
        (tmp_path / "account/token").write_text(f"{api.token}\n")
        assert (await use(client)).items == []


@pytest.mark.parametrize("missing", ["token", "ca.crt", "KUBERNETES_SERVICE_PORT"])
def test_an_incomplete_service_account_is_one_clear_error(api, tmp_path, monkeypatch, missing):
    api.write_service_account(tmp_path / "account")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path / "account")
    for name, value in api.in_cluster_environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv(missing, raising=False)
    (tmp_path / "account" / missing).unlink(missing_ok=True)
    with pytest.raises(ConfigError, match=f"the pod's service account: .*{missing}.*Fix: "):
        ApiClient.load()


def test_a_pod_finds_an_api_server_on_ipv6(api, tmp_path, monkeypatch):
    api.write_service_account(tmp_path / "account")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path / "account")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "2001:db8::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    assert credentials.load_connection(None).server == "https://[2001:db8::1]:443"


async def test_an_exec_plugin_runs_again_when_its_token_is_refused_or_expired(api, tmp_path):
    statuses = [
        {"token": "revoked"},
        {"token": api.token, "expirationTimestamp": "2001-01-01T00:00:00Z"},
        {"token": api.token},
    ]
    (tmp_path / "left").write_text("".join(json.dumps({"status": s}) + "\n" for s in statuses))
    script = """
        case $KUBERNETES_EXEC_INFO in *ExecCredential*) ;; *) exit 3;; esac
        head -n 1 "$LEFT"; rest=$(tail -n +2 "$LEFT"); echo "$rest" > "$LEFT"
    """
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", script],
        "env": [{"name": "LEFT", "value": str(tmp_path / "left")}],
    }
    async with as_user(tmp_path, exec=plugin) as client:
        for _ in range(3):
            await use(client)
    assert [request.code for request in api.requests] == [401, 200, 200, 200]
    assert not (tmp_path / "left").read_text().strip()
    async with as_user(
        tmp_path, exec={**plugin, "args": ["-c", "echo log in >&2; exit 1"]}
    ) as client:
        with pytest.raises(ApiError, match="sh exited with 1: log in"):
            await use(client)


async def test_an_abandoned_exec_plugin_ends_with_its_children(api, tmp_path):
    os.mkfifo(fifo := tmp_path / "held")
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", f"sleep 60 >{fifo} & wait"],
    }
    async with as_user(tmp_path, exec=plugin) as client:
        request = asyncio.create_task(use(client))
        with await asyncio.to_thread(fifo.open) as held:
            for _ in range(20):  # asyncio finishes starting the process a few turns later
                await asyncio.sleep(0)
            request.cancel()
            await asyncio.wait([request])
            assert select.select([held], [], [], 30)[0], "the child still holds the pipe"


async def test_kubeconfig_lists_are_merged_and_beat_the_service_account(api, tmp_path, monkeypatch):
    user = yaml.safe_load((tmp_path / "config").read_text())["users"][0]["name"]
    as_user(tmp_path, token="overridden")
    (tmp_path / "first").mkdir()
    (tmp_path / "first/token").write_text(api.token)
    text = f"\ufeffusers:\r\n- name: {user}\r\n  user: {{tokenFile: token}}\r\n"
    (tmp_path / "first/config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/none:{tmp_path}/first/config:{tmp_path}/config")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", api.host)
    async with ApiClient.load() as client:
        assert (await use(client)).items == []


@pytest.mark.parametrize(
    ("host", "proxied"),
    [
        ("api.example.com", True),
        ("api.internal", False),
        ("10.96.0.1", False),
        ("127.0.0.1", False),
    ],
)
def test_no_proxy_may_list_domains_and_networks(monkeypatch, host, proxied):
    monkeypatch.setenv("https_proxy", "me:p%40ss@proxy.example.com:3128")
    monkeypatch.setenv("no_proxy", ".internal, 10.96.0.0/12")
    proxy = client_module._proxy_for(urlsplit(f"https://{host}:6443"))
    assert (proxy and (proxy.url.port, proxy.auth)) == (
        (3128, (b"me", b"p@ss")) if proxied else None
    )


@pytest.mark.parametrize("text", [None, "", "[]", "token: [secret", "current-context: gone"])
def test_an_unusable_kubeconfig_is_one_clear_error(tmp_path, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError, match=f"cannot use {tmp_path}/config: .*Fix: ") as refusal:
        ApiClient.load(tmp_path / "config")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ("clusters: [{name: other}]", "it has no cluster c, only other"),
        ("clusters: [{name: c, cluster: {}}]", "its cluster c is not valid: .*`server`"),
        ("clusters: [{name: c, cluster: {server: 'http://a.invalid'}}]", "it has no user u\\."),
        ("clusters: {c: {}}", "it is not a kubeconfig: .*clusters"),
    ],
)
def test_the_error_names_the_entry_that_is_wrong(tmp_path, sections, cause):
    context = "current-context: x\ncontexts: [{name: x, context: {cluster: c, user: u}}]\n"
    (tmp_path / "config").write_text(context + sections)
    with pytest.raises(ConfigError, match=cause):
        ApiClient.load(tmp_path / "config")


def test_no_credentials_is_one_clear_error():
    with pytest.raises(ConfigError, match="no credentials"):
        ApiClient.load()


def ok(body):
    head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


@pytest.mark.parametrize(
    ("api_version", "plural", "hostile"),
    [
        ("resource.k8s.io/v1", "resourceclaims", b'"spec":{"opaque":{"parameters":{"a":%s}}}'),
        ("resource.k8s.io/v1", "resourceclaims", b'"status":{"devices":[{"data":{"a":%s}}]}'),
        ("v1", "pods", b'"metadata":{"managedFields":[{"fieldsV1":{"a":%s}}]}'),
    ],
)
@pytest.mark.parametrize("value", [b"[" * 5000 + b"]" * 5000, b'"\\ud800"'], ids=["deep", "text"])
async def test_one_hostile_item_hides_no_other(api_version, plural, hostile, value):
    body = b'{"items":[{%s},{"metadata":{"name":"innocent"}}]}' % (hostile % value)
    async with answering(ok(body)) as client:
        items = (await client.collection(api_version, plural).list()).items
    assert [len(items), items[1]["metadata"]["name"]] == [2, "innocent"]


async def test_pages_shrink_to_fit_large_objects(monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE_BYTES", 5000)
    items = [{"n": n, "padding": "x" * (6000 if n == 4 else 1500)} for n in range(30)]

    def page(request):
        query = dict(parse_qsl(urlsplit(request.split()[1].decode()).query))
        start = int(query.get("continue", 0))
        end = start + int(query["limit"])
        more = {"continue": str(end)} if end < len(items) else {}
        return ok(json.dumps({"items": items[start:end], "metadata": more}).encode())

    async with answering(page) as client:
        pages = [each.items async for each in client.collection("v1", "pods").pages()]
    assert [item["n"] for each in pages for item in each] == list(range(30))
    assert max(map(len, pages)) in (2, 3)


async def test_a_request_can_be_cancelled_at_any_moment(api, tmp_path):
    """Otherwise a plugin that is told to stop just then would go on for ever."""
    lost = []
    for turns in range(60):
        async with ApiClient.load(tmp_path / "config", timeout=60) as client:
            task = asyncio.create_task(client.json("/api/v1/nodes"))
            for _ in range(turns):
                await asyncio.sleep(0)
            if task.cancel():
                await asyncio.wait([task])
                lost += [] if task.cancelled() else [turns]
    assert lost == []
