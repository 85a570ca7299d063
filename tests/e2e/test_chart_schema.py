"""The chart refuses the `devices` that the agent refuses, and no others."""

import itertools
import json
import random
import re

import pytest
import yaml

from nodeplug import ConfigError
from nodeplug.agent.config.settings import RESOURCES
from nodeplug.agent.config.sources import Sources
from tests.e2e.releases import objects
from tools.generate.chart_schema import files
from tools.generate.manifests import ChartError, render

PROBES = yaml.safe_load(r"""
[null, true, 0, 3, -1, 1.5, 660, 80000, "", " ", "3", " 0x1F ", "No", "maybe", "0660", "10C4",
 "1-2.3", "0-3,7", "01:00.A", "0000:3B:00.1", /dev/a, " /dev/a* ", /dev/, "/dev/[a", "/dev/[^a-c]",
 "0", "0x0", /, "/dev/*", "//dev/a/../?*", "/*/*", r,
 "a[", a/b, A.b/c, DRA, PCI, Mdev, mount, Serial, RW, tty, ttyUSB, VFIO, "v.com/gpu=*",
 [], [a], [null], {}, {A: "{id}"}, {A: "{{x}} {serial}"}, {A: null}, {"A=": b}, {A: 1}]
""")
GROUPS = {
    "paths": {"paths": [{"path": "/dev/a"}]},
    "usb": {"usb": [{"vendor": "1", "product": "2"}]},
    "match": {"match": [{"bus": "pci", "vendor": "1"}]},
    "expose": {"match": {"bus": "usb", "vendor": "1"}, "expose": [{"subsystem": "tty"}]},
}
IDS = {"vendor", "product", "serial", "class", "mode"}
NAMES = {"name", "nodes", "driver", "parentInterface", "subsystem"}


def probes_for(key):
    """Helm turns 0403 into 259 and the name `on` into true, so the chart wants them in quotes."""
    respelt = int | float if key in IDS else bool if key in NAMES else ()
    spellings = itertools.cycle([key, key.upper(), key.lower()])
    return [{next(spellings): probe} for probe in PROBES if not isinstance(probe, respelt)]


def keys_of(schema):
    schema = schema["anyOf"][-1] if "anyOf" in schema else schema
    return schema["items"]["properties"]


def each_setting_with_each_probe():
    resource = keys_of(RESOURCES.schema())
    group = keys_of(resource["groups"])
    for key in resource:
        base = without({"groups": [GROUPS["paths"]]}, key)
        yield from (base | probe for probe in probes_for(key))
    for key in group:
        yield from ({"groups": probe} for probe in probes_for(key))
    for kind, base in GROUPS.items():
        for key in keys_of(group[kind]):
            for probe in probes_for(key):
                yield {"api": "dra", "groups": base | {kind: without(base[kind][0], key) | probe}}


def without(section, key):
    return {name: value for name, value in section.items() if name != key}


def mixtures(count):
    """Of settings that are each valid, for the rules between them."""
    rng = random.Random(1)

    def some(share, **choices):
        return {k: rng.choice(values) for k, values in choices.items() if rng.random() < share}

    def placed():
        return (
            some(0.15, mountPath=["/a", "/a/", ""], gid=[0, 5], mode=["0660", 660])
            | some(0.02, typo=[1, None])
            | some(0.1, permissions=["r", "RW"])
        )

    for _ in range(count):
        path = (
            {"path": "/dev/a"} | placed() | some(0.4, all=[True, "off"], type=["Mount", "device"])
        )
        path |= some(0.2, readOnly=[True, "no"])
        match = some(1, bus=["usb", "PCI", "mdev"]) | some(0.8, vendor=["1"])
        match |= some(
            0.08, port=["1-2"], serial=["a", "a", ""], vf=[0], type=["a"], parent=["01:00.0"]
        )
        expose = placed() | some(0.8, subsystem=["tty", "vfio", "usb"])
        expose |= some(0.15, path=["/dev/kfd"], name=["a*"], index=[0])
        kinds = {"paths": [path], "match": [match], "cdi": ["a.b/c=*"], "usb": [{"vendor": "1"}]}
        group = {kind: kinds[kind] for kind in rng.choices([*kinds], [4, 6, 1, 1], k=1)}
        group |= some(0.05, **kinds) | some(0.6 if "match" in group else 0.1, expose=[expose])
        group |= some(0.25, count=[0, 2, "0x2", "040000"], identity=["port", "serial"])
        facts = [{"A": f"{{{fact}}}"} for fact in ("id", "serial", "uuid", "kind", "{x}")]
        yield (
            {"groups": [group] * rng.choice([1, 2])}
            | some(0.3, api=["dra"], env=facts)
            | some(0.03, count=[2], Description=["a"], node=["a"])
            | {"x-a": 1}
        )


def named(case, number):
    """Without two that clash, so that one run of Helm judges them all."""
    if {"name", "NAME"} & set(case):
        return case | {"nodes": "*"}
    anywhere = {} if {"nodes", "NODES"} & set(case) else {"nodes": "*"}  # the counts do not add up
    return case | {"name": f"r{number}"} | anywhere


def agent_refuses(devices):
    sources = Sources(None, [json.dumps(devices)], None, None, {"NODE_NAME": "a"})
    try:
        sources.load(b"")
    except ConfigError:
        return True
    return False


def refused_by_chart(resources):
    """Helm reports all that the schema refuses, and only then what the templates do."""
    refused = []
    while True:
        try:
            render({"devices": resources, "deviceClasses": {"create": False}})
            return refused
        except ChartError as error:
            indexes = {int(index) for index in re.findall(r"at '/devices/(\d+)", str(error))}
            assert indexes, error
        refused += [resources[index] for index in indexes]
        resources = [each for index, each in enumerate(resources) if index not in indexes]


@pytest.mark.parametrize(
    "cases", [each_setting_with_each_probe, lambda: mixtures(600)], ids=["alone", "together"]
)
def test_chart_and_agent_agree(cases):
    resources = [named(case, number) for number, case in enumerate(cases())]
    by_agent = {json.dumps(each) for each in resources if agent_refuses([each])}
    by_chart = {json.dumps(each) for each in refused_by_chart(resources)}
    assert 100 < len(by_agent) < len(resources) - 100
    assert sorted(by_chart - by_agent) == [], "only the chart refuses these"
    assert sorted(by_agent - by_chart) == [], "only the agent refuses these"


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("[{name: a}, {NAME: devic.es/a, nodes: a}]", "a is defined twice"),
        ("[{name: kubernetes.io/a}]", "reserves that domain"),
        (f"[{{name: a.example/{'a' * 60}, api: dra}}]", "Shorten them"),
        ("[{name: a, groups: [{paths: [/dev/a]}]}]", 'Write it as {path: "/dev/a"}'),
        (
            "[{name: a, groups: [{match: {bus: usb, vendor: '1', serail: A}}]}]",
            "/groups/0/match/serail': value must be 'under a known key: vendor, product, serial, ",
        ),
        ("[{name: a, node: [lab]}]", "/0/node': value must be 'under a known key: .*nodes"),
        ("[{name: a, nodes: []}]", "/0/nodes': value must be 'filled in"),
        ("{name: a, groups: {match: {bus: usb, port: 1-2, serial: }}}", "serial': .*'filled in"),
        ("[{name: a, groups: {count: 60000}}, {name: b, groups: {count: 60000}}]", "than 100000"),
        ("[{groups: []}]", "missing property 'name'"),
        (
            "{name: a, groups: {match: {bus: usb, port: 1-2}, expose: {subsystem: ttyUSB}}}",
            "subsystem': value must be one of 'tty', ",
        ),
    ],
)
def test_a_refusal_names_the_fix(devices, message):
    assert agent_refuses(yaml.safe_load(devices))
    with pytest.raises(ChartError, match=message):
        render(f"devices: {devices}")


def test_a_mode_that_helm_has_misread_is_refused():
    with pytest.raises(ChartError, match=r"read the mode as 432\. Quote it"):
        render("{api: dra, devices: {name: a, groups: {paths: {path: /dev/a, mode: 0660}}}}")


def test_another_spelling_gets_its_device_class():
    devices = [{"Name": " a ", "API": "Dra", "nodes": name} for name in ("x*", "y*")]
    found = objects({"api": "Device-Plugin", "x-anchors": [], "devices": [*devices, None]})
    assert found["DeviceClass"]["metadata"]["name"] == "a.devic.es"


def test_the_rules_are_current():
    assert {path: path.read_text() for path in files()} == files(), "run `make manifests`"
