"""A slip in the configuration is refused, unless it cannot give more than was written."""

import hashlib
import json
import logging
from pathlib import Path

import pytest
import yaml

from nodeplug import ConfigError
from nodeplug.agent.config.sources import Sources
from tests.agent.support import agent_for, given, scan, touch

CHART = Path(__file__).parents[3] / "deploy/helm/nodeplug"
STICK = "match: {bus: usb, vendor: 0403, %s}"
FILE = """\
devices:
  - name: x
    %(resource)s
    groups:
      - {%(group)s}
%(top)s
"""


def load(group="paths: {path: /dev/a}", resource="", top=""):
    text = FILE % {"group": group, "resource": resource, "top": top}
    return Sources(Path("c.yaml"), (), None, None, {"NODE_NAME": "a"}).load(text.encode())


def refusal(**parts):
    with pytest.raises(ConfigError) as caught:
        load(**parts)
    (line,) = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("group", "words"),
    [
        (STICK % "serail: A", "'serail' is unknown here. Fix: did you mean 'serial'?"),
        (STICK % "serialNumber: A", "did you mean 'serial'?"),
        (STICK % "pfNames: [a]", "use parentInterface"),
        (STICK % "count: 2", "move it out, into the group"),
        ("match: {bus: usb, idVendor: 1}", "call it vendor"),
        ("match: {bus: pci, vendor: 1, device: 2}", "call it product"),
        ("usb: {vendor: 1, product: 1, port: 1-2}", "'port' is unknown here"),
        ("paths: {path: /a, type: Mount, read_only: true}", "did you mean 'readOnly'?"),
        ("paths: {path: /a, permission: r}", "did you mean 'permissions'?"),
        ("match: {bus: pci, vendor: 1}, exposes: {subsystem: drm}", "did you mean 'expose'?"),
        (STICK % "" + ", expose: {subsystem: tty, names: a}", "did you mean 'name'?"),
        ("paths: {path: /a}, nodes: [lab]", "move it out, beside groups"),
        *((STICK % f"serial: {empty}", "serial is empty") for empty in ("", "''", "' '", "~")),
        (STICK % "port: ", "port is empty"),
        ("usb: {vendor: 1, product: 1, serial: ''}", "serial is empty"),
        ("paths: {path: /a, permissions: ''}", "permissions is empty"),
        ("paths: {path: /a, type: Mount, readOnly: }", "readOnly is empty"),
        (STICK % "" + ", expose: []", "expose is empty"),
        (STICK % "" + ", expose: [null]", "an item of expose is empty"),
        (STICK % "" + ", expose: {subsystem: tty, index: }", "index is empty"),
        ("paths: [{path: /a}, null]", "an item of paths is empty"),
        ("paths: {path: /a}, count: 0", "count '0' is too small"),
        ("paths: {path: /a}, count: ", "count is empty"),
        ("paths: {path: /a, readOnly: true}", "write 'permissions: r'"),
        ("paths: {path: /a, type: Mount, permissions: r}", "write 'readOnly: true'"),
        *(
            (f"paths: {{path: '{path}'}}", "every node of the host")
            for path in ("/dev/", "/dev/*", "/", "/*", "/dev/dri/..", "//dev/**", "/d*", "/*/?*")
        ),
        (STICK % "" + ", expose: {path: /dev}", "every node of the host"),
    ],
)
def test_in_a_group(group, words):
    assert (line := refusal(group=group)).startswith("c.yaml:5: ")
    assert words in line


@pytest.mark.parametrize(
    ("resource", "words"),
    [
        ("node: [lab]", "did you mean 'nodes'?"),
        ("nodeSelector: {a: b}", "use nodes"),
        ("enabled: false", "'enabled' is unknown here"),
        ("serial: A", "'serial' is unknown here"),
        ("nodes: []", "nodes is empty"),
        ("nodes:", "nodes is empty"),
        ("nodes: [null]", "an item of nodes is empty"),
    ],
)
def test_in_a_resource(resource, words):
    assert (line := refusal(resource=resource)).startswith("c.yaml:3: ")
    assert words in line


@pytest.mark.parametrize("top", ["nodes: [lab]", "serial: A", "readOnly: true", "nodeName: a"])
def test_a_key_that_has_slipped_to_the_top(top):
    assert refusal(top=top).startswith(f"c.yaml:6: the key '{top.partition(':')[0]}' is unknown")


@pytest.mark.parametrize(
    ("parts", "warnings"),
    [
        ({"resource": "count: 10"}, 1),  # as generic-device-plugin's help has it
        ({"resource": "description: A stick"}, 1),
        ({"resource": "x-owner: lab"}, 0),
        ({"resource": "env:"}, 0),
        ({"top": "version: false"}, 1),
        ({"group": "paths: [{path: /dev/a, type: ''}], usb: null"}, 2),  # as Go writes it
        ({"group": "paths: [{path: /dev/a, mountPath: , optional: , limit: 0}], usb: []"}, 3),
        ({"group": "paths: [{path: /dev/a, readOnly: true, permissions: r}]"}, 0),
        ({"group": "paths: [{path: /dev/a, readOnly: false, permissions: rw}]"}, 0),
    ],
)
def test_what_cannot_widen_keeps_its_device_and_id(tmp_path, parts, warnings):
    touch(tmp_path, "/dev/a")
    parts = {"group": "paths: {path: /dev/a}", "resource": "", "top": ""} | parts
    (path := tmp_path / "c.yaml").write_text(FILE % parts)
    agent = agent_for(tmp_path, config=path)
    devices = {id_: given(device) for id_, device in scan(agent).items() if device.healthy}
    assert devices == {hashlib.sha1(b"0/dev/a").hexdigest(): {"/dev/a": "/dev/a"}}
    assert len(agent.warnings) == warnings


@pytest.mark.parametrize("path", ["/dev/snd", "/dev/tty*", "/dev/*/event0", "/data/*", "/devices"])
def test_a_part_of_dev_is_not_all_of_it(path):
    assert load(f"paths: {{path: '{path}'}}").warnings == []


def test_the_charts_values_load_without_a_warning(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    keys = json.loads((CHART / "values.schema.json").read_text())["properties"]
    values = dict.fromkeys(keys) | yaml.safe_load((CHART / "values.yaml").read_text())
    (path := tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    scan(agent := agent_for(tmp_path, config=path))
    assert agent.warnings == [], "run `make manifests`"
    assert "only the chart reads these keys: affinity, " in caplog.text


def test_a_reload_with_a_slip_gives_no_more_than_the_last_good_file(booted, scratch, caplog):
    def offered(line):
        path.write_text(FILE % {"group": STICK % line, "resource": "", "top": ""})
        return list(scan(agent)), agent._live.in_use

    path = scratch / "c.yaml"
    path.write_text(FILE % {"group": STICK % "serial: A1000001", "resource": "", "top": ""})
    agent = agent_for(booted.root, config=path)
    assert offered("serail: B2000002") == offered("serial: ") == (["1-1"], False)
    assert "c.yaml:5: the key 'serail' is unknown here" in caplog.text
    assert offered("serial: B2000002") == (["1-2.3"], True)


def test_the_counts_of_a_node_have_a_limit():
    def resources(count, **more):
        group = {"count": count, "paths": [{"path": "/dev/a"}]}
        text = json.dumps([{"name": f"r{n}", "groups": [group], **more} for n in range(200)])
        return Sources(None, [text], None, None, {"NODE_NAME": "a"}).load(b"").resources

    assert len(resources(500)) == 200
    assert resources(75_000, nodes="b") == ()
    with pytest.raises(ConfigError, match=r"^--device:1: with devic.es/r199, .* than 100,000"):
        resources(501)
