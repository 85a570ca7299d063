import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nodeplug import ConfigError
from nodeplug.agent import schema
from nodeplug.agent.config.sources import ServeOptions, Sources
from tests.agent.support import ZIGBEE, agent_for, scan

YAML = """\
domain: example.com
devices:
  - name: sdr
    groups:
      - count: 10
        usb:
          - vendor: "0403"
            product: "1e10"
            serial: "0012"
      - paths:
          - path: /dev/a
            mountPath: /dev/é😀
            optional: true
"""
JSON = json.dumps(yaml.safe_load(YAML), indent="\t")
TOML = """\
domain = 'example.com' # "a" = [
[[devices]]
name = \"\"\"sdr\"\"\"
[[devices.groups]]
count = 1_0
usb = [
  {vendor = 0x0403, product = 1e10, "serial" = "0012"},
]
[[devices.groups]]
paths.path = "/dev/a"
paths.mountPath = "/dev/\\u00e9😀"
paths.optional = true
"""
ANCHORS = """\
x-ids: &ids {vendor: 0403, product: ffff}
x-path: &path {path: /dev/a, mountPath: /dev/é😀, optional: yes}
domain: example.com
device:
  name: " sdr "
  groups: [{count: 10, usb: {<<: *ids, product: 1e10, serial: 0012}}, {paths: [*path]}]
"""


def load(data, name="c.yaml", devices=(), domain=None, api=None, environ=None):
    data = data.encode() if isinstance(data, str) else data
    return Sources(Path(name), devices, domain, api, environ or {}).load(data)


def errors(*arguments, **keywords):
    with pytest.raises(ConfigError) as caught:
        load(*arguments, **keywords)
    return str(caught.value).splitlines()


def test_the_clean_file():
    (resource,) = load(YAML).resources
    usb, paths = resource.groups
    assert (resource.name, resource.api, usb.count) == ("example.com/sdr", "device-plugin", 10)
    assert usb.usb[0].wanted() == {"vendor": "0403", "product": "1e10", "serial": "0012"}
    assert (paths.paths[0].mount_path, paths.paths[0].optional) == ("/dev/é😀", True)


SAME = {
    "crlf.yaml": YAML.replace("\n", "\r\n"),
    "bom.yaml": YAML.encode("utf-8-sig"),
    "utf16.yaml": YAML.encode("utf-16"),
    "utf16-unmarked.yaml": YAML.encode("utf-16-be"),
    "utf32.yaml": YAML.encode("utf-32"),
    "two-marks.toml": "\ufeff\ufeff" + TOML,
    "ctrl-z.yaml": YAML + "\x1a",
    "latin1-comment.yaml": b"# caf\xe9\n" + YAML.encode(),
    "markers.yaml": f"%YAML 1.2\n---\n{YAML}...\n---\n# nothing\n",
    "case.yaml": re.sub(r"\w+:", lambda key: key[0].upper(), YAML),
    "unquoted.yaml": YAML.replace('"', ""),
    "prefixed.yaml": YAML.replace('"0403"', "0x403").replace('"1e10"', "'0X1E10'"),
    "quoted.yaml": YAML.replace(": 10", ': "10"').replace("true", "'True'"),
    "no-break-spaces.yaml": YAML.replace(" ", "\xa0"),
    "anchors.yml": ANCHORS,
    "config": YAML,
    "tabs.JSON": JSON,
    "numbers.json": JSON.replace('"1e10"', "1e10"),
    "plain.toml": TOML,
    "windows.toml": TOML.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_reads_like_the_clean_one(name):
    assert load(SAME[name], name) == load(YAML)


@pytest.mark.parametrize("comment", ["// a\n", "/* a */ "])
def test_a_comment_in_json_is_refused_and_never_read_as_part_of_a_key(comment):
    with pytest.raises(ConfigError, match=r"c\.json:2: JSON has no comments"):
        load(f'{{"devices": [],\n {comment}"domain": "a.example"}}', "c.json")


@pytest.mark.parametrize("digits", ["2838", "0403", "1e10"])
@pytest.mark.parametrize("form", ["{}", "0x{}", '"{}"', '"0x{}"'])
def test_ids_are_hex_in_a_file_and_in_a_flag(digits, form):
    entry = f"{{name: x, groups: [{{usb: [{{vendor: 1, product: {form.format(digits)}}}]}}]}}"
    for config in load(f"devices: [{entry}]"), load("", devices=[entry]):
        assert config.resources[0].groups[0].usb[0].product.hex == digits


def test_digits_that_would_match_as_decimal_are_pointed_out(booted, caplog):
    entry = "{name: x, groups: [{usb: [{vendor: %s, product: 24577}]}]}"
    assert len(scan(agent_for(booted.root, entry % "0403"))) == 1  # five digits are decimal
    assert scan(agent_for(booted.root, entry % '"1027"')) == {}
    assert "decimal" not in caplog.text
    assert scan(agent_for(booted.root, entry % "1027")) == {}
    assert re.search(r'decimal they would match 0403:6001 .* write vendor: "0403"', caplog.text)


def test_unknown_keys_come_with_a_suggestion():
    text = YAML.replace("mountPath", "mount_path").replace("    groups", "    count: 2\n    groups")
    mount_path, count = errors(text)
    assert re.match(r"warning: c.yaml:4: the key 'count' .* groups", count)
    assert re.match(r"c.yaml:13: the key 'mount_path' .* did you mean 'mountPath'\?", mount_path)


def test_all_errors_come_at_once_with_their_lines():
    text = """\
domain: Example
devices:
  - name: a
    groups:
      - count: -1
        paths:
          - path: dev/a
          - {path: /a, mode: 660}
      - {paths: {path: /a}, usb: {vendor: 1, product: 1}}
  - groups: []
  - name: a
"""
    lines = errors(text)
    assert [int(line.split(":")[1]) for line in lines] == [1, 5, 7, 8, 9, 10, 11]
    assert all(". Fix: " in line for line in lines)


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ("count: 75001", "is too large"),
        ("count: 1.5", "not a whole number"),
        ("count: [1]", "is a list, not a single value"),
        ("paths: {path: /a, Path: /b}", "set twice"),
        ("paths: [/dev/a]", "is the text '/dev/a', not a mapping"),
        ("paths: {path: '/a['}", "not a valid glob"),
        ("paths: {path: /a, type: Volume}", "use one of Device, Mount"),
        ("paths: {path: /a, permissions: rx}", "letters other than"),
        ("paths: {path: /a, optional: maybe}", "neither true nor false"),
        ('paths: {path: "/a\\0"}', "not valid text"),
        ("paths: {path: /a*, all: true, mountPath: /b}", "share one mountPath"),
        ("paths: {path: /a, uid: 1}", "device plugin API cannot"),
        ("paths: {path: /a}, expose: {subsystem: tty}", "need a match"),
        ("usb: {vendor: '10c4:ea60', product: 1}", "four hex digits"),
        ("usb: {vendor: 65536, product: 1}", "four hex digits"),
        ("match: {vendor: 1}", "has no bus"),
        ("match: {bus: usb}", "every USB device"),
        ("match: {bus: usb, address: '00:01.0'}", "has no address"),
        ("match: {bus: usb, port: 3}", "not a USB port"),
        ("match: {bus: usb, vendor: 1}, expose: {subsystem: video}", "did you mean 'video4linux'"),
        ("match: {bus: usb, vendor: 1}, expose: {subsystem: vfio}", "on the USB bus"),
        ("match: {bus: pci, vendor: 1}, expose: {subsystem: vfio}, count: 2", "cannot be shared"),
        ("match: {bus: mdev, type: a}, count: 2", "cannot be shared"),
        ("match: {bus: mdev}", "add a type or parent"),
        ("match: {bus: usb, vendor: 1}, expose: {subsystem: ttyUSB}", "did you mean 'tty'"),
        ("match: {bus: usb, vendor: 1}, expose: {name: a}", "one of subsystem and path"),
        ("match: {bus: usb, vendor: 1}, expose: {subsystem: a, path: /a}", "exactly one of"),
        ("match: {bus: usb, vendor: 1}, expose: {path: /a*}", "is a glob"),
        ("match: {bus: usb, vendor: 1}, expose: {path: /a, index: 0}", "one node"),
        ("match: {bus: usb, vendor: 1}, expose: [/dev/kfd]", "'{path: /dev/kfd}'"),
        ("match: {bus: pci, vendor: 1}, expose: {subsystem: drm, name: /dev/a}", "without '/'"),
        ("match: {bus: pci, vendor: 1}, expose: {subsystem: drm, name: '['}", "valid glob"),
        ("match: {bus: pci, parent: eth0}", "not a PCI address"),
        ("match: {bus: pci, parentInterface: 'a#0-3'}", "follows the '#' as vf"),
        ("match: {bus: pci, vf: 3-1}", "rising ranges"),
        ("match: {bus: pci, type: a}, expose: {subsystem: drm}", "has no type"),
        ("cdi: nvidia.com/gpu", "vendor/class=name"),
        ("cdi: 'nvidia.com/*=0'", "a glob only in the name"),
        ("cdi: a.com/b=c, paths: {path: /a}", "both paths and cdi"),
    ],
)
def test_a_wrong_group_is_one_error(group, cause):
    (error,) = errors(f"devices:\n- name: x\n  groups:\n  - {{{group}}}")
    assert error.startswith("c.yaml:4: ")
    assert cause in error


def test_one_mistake_is_not_reported_again_as_its_consequences():
    assert len(errors("devices: {name: a, api: dr, groups: {paths: {path: /a, uid: 1}}}")) == 1
    assert len(errors("devices: {name: a, env: {P: '{port}'}, groups: {match: {bus: ubs}}}")) == 1


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
REFUSED = [
    ("c.yaml", "", "1: no devices"),
    ("c.yaml", "a: 1\n\tb: 2", "2: .* not tabs"),
    ("c.yaml", "a: 1\n---\nb: 2", "3: a second document"),
    ("c.yaml", "a: &a [*a]", "1: the alias"),
    ("c.yaml", "a: !!python/name:os.system", "1: the tag"),
    ("c.yaml", "a:\n  \x1b[31m", r"2: .* control character '\\x1b'"),
    ("c.yaml", b"devices:\n  name: caf\xe9", "2: .* as UTF-8"),
    ("c.yaml", "devices: {name: null}", "1: .* quoted if it is 'null'"),
    ("c.yaml", "devices: {name: a/b/c}", "1: .* not a resource name"),
    ("c.yaml", "devices: {name: a, env: {A: {id}}}", "1: .* in quotes"),
    ("c.yaml", "devices: {name: a, env: {A: '{pth}'}}", "1: .* did you mean 'path'"),
    ("c.yaml", "devices: {name: a, env: {A: null}}", "1: 'A' has no value"),
    ("c.yaml", f"```yaml\n{YAML}```", "1: this is not valid YAML"),
    ("c.json", '{\n"a": [1,\n}', "3: this is not valid JSON"),
    ("c.toml", "a = '''\n\n'''\nb = = 1", "4: this is not valid TOML"),
    ("c.toml", 'a = 1\nb = "open\n', "2: this is not valid TOML"),
    ("c.toml", TOML.replace("1_0", "ten"), "5: count 'ten'"),
    ("c.yaml", "#" * (2**20 + 1), " it is larger than 1 MiB"),
    ("c.yaml", "[" * 2**20, "1: it nests more than 32"),
    ("c.toml", "a = " + "[" * 2**19, "1: it nests more than 32"),
    ("c.toml", "a." * 2**18 + "a = 1", "1: it nests more than 32"),
    ("c.yaml", BOMB, "6: it holds more than 100,000"),
]


@pytest.mark.parametrize(("name", "data", "error"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_wrong_file_is_refused_with_its_line(name, data, error):
    assert re.match(f"{name}:{error}", errors(data, name)[0])


def test_flags_beat_the_environment_and_that_the_file():
    text = YAML + "api: dra\nlisten: ':1'\nlog-level: warn\nplugin-directory: /file\n"
    environ = {"DOMAIN": "env.test", "LISTEN": ":2", "LOG_LEVEL": "", "CONFIG": "x", "DEVICE": "x"}
    config = load(text, environ=environ)
    assert (config.domain, config.options) == ("env.test", ServeOptions("/file", ":2", "warn"))
    assert config.resources[0].api == "dra"
    flags = ["name: a", '{"name": "b.org/B_1", "api": "dra"}']
    config = load(text, devices=flags, domain="flag.test", api="device-plugin", environ=environ)
    names = {resource.name: resource.api for resource in config.resources}
    assert names == {"flag.test/a": "device-plugin", "b.org/B_1": "dra"}
    assert "--device replaces them" in config.warnings[0]


def test_errors_name_the_flag_or_variable():
    lines = errors("", devices=["name: a", "name: '-'"], environ={"LOG_LEVEL": "loud"})
    assert [line.split(": ")[0] for line in lines] == ["$LOG_LEVEL", "--device #2:1"]


def test_the_file_is_searched_for(tmp_path, monkeypatch):
    first, second = tmp_path / "etc", tmp_path / "cwd"
    monkeypatch.setattr("nodeplug.agent.config.sources.SEARCHED", (first, second))
    (first / "config").mkdir(parents=True)  # a directory is not the file
    second.mkdir()
    (second / "config.json").write_text('{"unrelated": 1}')
    assert agent_for(tmp_path, usual=True).warnings == []
    (second / "config.json").write_text('{"domain": "second.test"}')
    assert agent_for(tmp_path, ZIGBEE).name == "second.test"
    (first / "config.yaml").write_text(YAML)
    assert agent_for(tmp_path).name == "example.com"
    with pytest.raises(ConfigError, match=r"absent\.yaml: it cannot be read: No such file"):
        agent_for(tmp_path, config=tmp_path / "absent.yaml")


def assert_result_or_located_error(data, name):
    try:
        assert load(data, name).resources
    except ConfigError as error:
        for line in str(error).split("\n"):
            assert re.fullmatch(rf"(warning: )?{name}:\d+: .+\. Fix: .+|and \d+ more", line)


PIECES = st.sampled_from([*"[]{}:,-&*!|>#'\"\\\n\t =.", "<<: ", "\\ud800", "0x", "'''", "~"])
NOISE = st.lists(PIECES | st.text(max_size=2), max_size=4).map("".join)
WORDS = sorted(set(re.findall(r'"([\w-]+)"', schema.render())))
DOCUMENTS = st.recursive(
    st.sampled_from([*WORDS, "/dev/*", "0403", "{port}", None, True, 1]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)


@given(st.sampled_from(sorted(SAME)), st.integers(0, 400), st.integers(0, 12), NOISE)
def test_a_damaged_file_gives_a_result_or_a_located_error(name, at, cut, noise):
    data = SAME[name] if isinstance(SAME[name], bytes) else SAME[name].encode()
    assert_result_or_located_error(data[:at] + noise.encode() + data[at + cut :], name)


@given(st.binary(max_size=30), st.sampled_from(["c.yaml", "c.json", "c.toml"]))
def test_any_bytes_give_a_result_or_a_located_error(data, name):
    assert_result_or_located_error(data, name)


@given(st.sampled_from(["paths", "usb", "match", "expose", "count"]), DOCUMENTS)
def test_any_group_gives_a_result_or_a_located_error(key, value):
    document = {"devices": [{"name": "x", "groups": [{key: value}]}]}
    assert_result_or_located_error(json.dumps(document), "c.json")


def test_the_published_schema_is_current():
    published = Path(__file__).parents[3] / "docs/configuration.schema.json"
    fix = "run: python -m nodeplug.agent.schema > docs/configuration.schema.json"
    assert published.read_text() == schema.render() + "\n", fix


def test_every_key_is_in_the_reference():
    page = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
    keys = set(re.findall(r'"([\w-]+)": \{\s+"description"', schema.render()))
    assert "mountPath" in keys
    entries = re.findall(r"^### (.*)\n\n(?:Default: |Required)", page, re.MULTILINE)
    assert keys - set(re.findall(r"`(.*?)`", " ".join(entries))) == set()
