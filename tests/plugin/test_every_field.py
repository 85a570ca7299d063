"""Under each API, every field that is meant for a container reaches it, or is an error."""

import dataclasses
import json

import pytest

from nodeplug import Device, DeviceNode, Driver, DriverError, Edits, Hook, Mount
from nodeplug.kubelet import PodError, Request

NAME, VENDOR = "fields.example.com", "vendor.com/libs=all"
NODE, MOUNT, HOOK = DeviceNode("/dev/null", "/dev/x"), Mount("/usr", "/x"), Hook("poststop", "/x")

# A value for each field, which is not that of the plain one above.
VALUES = {
    DeviceNode: {
        "host_path": "/dev/zero",
        "container_path": "/dev/y",
        "permissions": "r",
        "uid": 0,
        "gid": 44,
        "mode": 0o640,
    },
    Mount: {"host_path": "/etc", "container_path": "/y", "read_only": True, "options": ["noexec"]},
    Hook: {"stage": "createRuntime", "path": "/y", "args": ["y", "", "a b"], "env": {"A": "b=c"}},
    Device: {"nodes": [NODE], "mounts": [MOUNT], "env": {"A": "b"}, "cdi_devices": [VENDOR]},
    Edits: {
        "env": {"A": "b"},
        "nodes": [NODE],
        "mounts": [MOUNT],
        "annotations": {"a": "b"},
        "cdi_devices": [VENDOR],
        "status": {"a": {"data": {"n": 1}}},
        "hooks": [HOOK],
        "groups": [44],
    },
}
FOR_THE_SCHEDULER = {"id", "resource", "attributes", "capacity", "numa", "healthy", "reason", "dra"}
FOR_HOLDERS = {Device: {"exclusive"}, DeviceNode: {"shared"}}
FOR_HOOKS = {"part_of"}
PLAIN = {DeviceNode: ("nodes", NODE), Mount: ("mounts", MOUNT), Hook: ("hooks", HOOK)}
REFUSED = {
    "dra": {"annotations"},
    "device-plugin": {"status", "hooks", "groups", "uid", "gid", "mode", "options"},
}


class Giving(Driver):
    name = NAME

    def __init__(self, own=None, edits=None, ids="a"):
        self.own, self.edits, self.ids = own or {}, edits or {}, ids

    def discover(self):
        return [Device(id_, resource="r", **self.own) for id_ in self.ids]

    def prepare(self, allocation):
        return Edits(**self.edits)


def cases():
    for kind, values in VALUES.items():
        for field, value in values.items():
            name, given = field, value
            if kind in PLAIN:
                name, plain = PLAIN[kind]
                given = [dataclasses.replace(plain, **{field: value})]
            for where in [kind] if kind in (Device, Edits) else [Device, Edits]:
                if name in VALUES[where]:
                    title = f"{kind.__name__}.{field} in {where.__name__}"
                    yield pytest.param(where, name, field, given, id=title)


@pytest.fixture
def node(kubelet):
    device = {"name": "all", "containerEdits": {"env": ["VENDOR=1"]}}
    spec = {"cdiVersion": "0.3.0", "kind": "vendor.com/libs", "devices": [device]}
    (kubelet.cdi_directory / "vendor.json").write_text(json.dumps(spec))
    kubelet.timeout = 60
    return kubelet


def run(node, driver, api):
    node.serve(driver, api=api)
    if api == "dra":
        return node.run_pod(claims=[node.create_claim(NAME, count=len(driver.ids))])
    return node.run_pod({f"{NAME}/r": len(driver.ids)})


@pytest.mark.parametrize("kind", VALUES)
def test_no_field_is_left_out_of_this_test(kind):
    elsewhere = FOR_THE_SCHEDULER | FOR_HOOKS if kind is Device else set()
    elsewhere |= FOR_HOLDERS.get(kind, set())
    assert {field.name for field in dataclasses.fields(kind)} == VALUES[kind].keys() | elsewhere


@pytest.mark.parametrize("api", REFUSED)
@pytest.mark.parametrize(("where", "name", "field", "given"), list(cases()))
def test_a_field_arrives_or_is_refused(node, api, where, name, field, given):
    driver = Giving({name: given}) if where is Device else Giving(edits={name: given})
    if refused := {name, field} & REFUSED[api]:
        with pytest.raises((PodError, DriverError), match=f"cannot.*{min(refused)}|{name}.*cannot"):
            run(node, driver, api)
        return
    pod = run(node, driver, api)
    if name == "status":
        [claim] = node.api.list("ResourceClaim")
        assert claim["status"]["devices"][0]["data"] == given["a"]["data"]
    else:
        assert getattr(pod, name) == given


def test_what_several_devices_share_is_given_once(node):
    edits = {"hooks": [HOOK], "groups": [44, 44], "cdi_devices": [VENDOR]}
    pod = run(node, Giving({"cdi_devices": [VENDOR]}, edits, ids="ab"), "dra")
    assert (pod.hooks, pod.groups, pod.env) == ([HOOK], [44], {"VENDOR": "1"})


def test_admin_access_gets_a_devices_own_cdi_devices_and_no_hook(node):
    node.serve(Giving({"cdi_devices": [VENDOR]}, {"hooks": [HOOK]}), api="dra")
    pod = node.run_pod(claims=[node.create_claim(Request(NAME, admin_access=True))])
    assert (pod.env, pod.hooks) == ({"VENDOR": "1"}, [])


def test_a_mount_option_replaces_the_default_of_its_kind(node):
    run(node, Giving({"mounts": [Mount("/usr", options=["bind", "rslave", "ro"])]}), "dra")
    [path] = node.cdi_directory.glob("k8s.*")
    [mount] = json.loads(path.read_text())["devices"][0]["containerEdits"]["mounts"]
    assert mount["options"] == ["ro", "bind", "rslave"]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Hook("create", "/x"), "use one of prestart, createRuntime"),
        (lambda: Hook("poststop", "x"), "absolute path"),
        (lambda: Hook("poststop", "/x", args="x y"), "a list of str"),
        (lambda: Hook("poststop", "/x", args=["a\0"]), "without NUL"),
        (lambda: Hook("poststop", "/x", env=["A=b"]), "a dict"),
        (lambda: Edits(hooks=HOOK), "a list of Hook"),
        (lambda: Edits(groups=["video"]), "of type str"),
        (lambda: Edits(groups=[-1]), "unsigned"),
        (lambda: Edits(groups=[0]), "no runtime adds"),
        (lambda: Mount("/x", options="nosuid"), "a list of str"),
        (lambda: Mount("/x", read_only=True, options=["rw"]), "both read-only"),
        (lambda: Device("a", resource="r", cdi_devices=["gpu0"]), "vendor.com/class=name"),
    ],
)
def test_a_mistake_is_reported_where_it_is_made(make, complaint):
    with pytest.raises(DriverError, match=complaint):
        make()
