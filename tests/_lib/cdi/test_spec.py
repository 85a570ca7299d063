"""Which specs a runtime accepts, and what names resolve to."""

import json
import os

import pytest
import yaml

from nodeplug._lib.cdi.registry import Registry
from nodeplug._lib.cdi.spec import (
    CdiError,
    CdiMount,
    CdiNode,
    ContainerEdits,
    build_spec,
    encode,
    parse_name,
    parse_spec,
)

ENV = {"env": ["A=1"]}


def spec(edits=ENV, name="a", **fields):
    devices = [{"name": name, "containerEdits": edits}]
    return {"cdiVersion": "0.5.0", "kind": "v.io/c", "devices": devices, **fields}


def write(directory, name, document):
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("kind", "name", "edits", "version"),
    [
        ("v.io/c", "a", ContainerEdits(device_nodes=[CdiNode("/dev/a")]), "0.3.0"),
        ("v.io/c", "a", ContainerEdits(mounts=[CdiMount("/a", "/a", type="tmpfs")]), "0.4.0"),
        ("v.io/c", "a", ContainerEdits(device_nodes=[CdiNode("/dev/a", "/dev/b")]), "0.5.0"),
        ("v.io/c", "0a", ContainerEdits(**ENV), "0.5.0"),
        ("v.io/c.d", "a", ContainerEdits(**ENV), "0.6.0"),
        ("v.io/c", "a", ContainerEdits(additional_gids=[20]), "0.7.0"),
        ("v.io/c", "a", ContainerEdits(intel_rdt={"schemata": []}), "1.1.0"),
    ],
)
def test_a_spec_gets_the_lowest_version_that_fits(kind, name, edits, version):
    assert build_spec(kind, {name: edits}).cdi_version == version


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (spec(colour=1), "unknown field `colour`"),
        (spec(cdiVersion="9.0.0"), "invalid version"),
        (spec(name="0a", cdiVersion="0.3.0"), "at least v0.5.0"),
        (spec(kind="3com.io/c"), "invalid kind"),
        (spec(devices=[]), "no devices"),
        (spec(devices=spec()["devices"] * 2), "multiple device"),
        (spec(name="a/b"), "invalid device name"),
        (spec({"env": None}), "empty device edits"),
        (spec({"env": ["=secret"]}), "environment variable"),
        (spec({"deviceNodes": [{"path": "/dev/a", "permissions": "rx"}]}), "permissions"),
        (spec({"mounts": [{"hostPath": "/a"}]}), "invalid mount"),
        (spec({"hooks": [{"hookName": "soon", "path": "/a"}]}), "hook name"),
        ([], "failed to parse"),
    ],
)
def test_what_a_runtime_rejects(document, cause):
    with pytest.raises(CdiError, match=cause):
        parse_spec(json.dumps(document).encode())


def test_an_older_runtime_rejects_a_newer_version():
    with pytest.raises(CdiError, match="invalid version"):
        parse_spec(json.dumps(spec(cdiVersion="1.0.0")).encode(), highest="0.8.0")


def test_yaml_is_read_as_people_save_it_and_cannot_multiply():
    text = (
        "\ufeffcdiVersion: 0.5.0\r\nkind: v.io/c\r\ndevices:\r\n- name: a\r\n  containerEdits:\r\n"
    )
    saved = (text + "    env: [A=1]\r\n    mounts:\r\n").encode()
    assert parse_spec(saved) == parse_spec(json.dumps(spec()).encode())
    with pytest.raises(CdiError, match="failed to parse"):
        parse_spec(b"a: &a [*a]")


def test_a_yaml_error_gives_the_line_and_does_not_quote_it():
    with pytest.raises(CdiError) as refusal:
        parse_spec(b"kind: a\nenv: [A=secret")
    assert refusal.value.cause == (
        "failed to parse CDI Spec: invalid YAML in line 2: did not find expected ',' or ']'"
    )


def test_names():
    assert parse_name("v.io/c=0000:01:00.0") == ("v.io", "c", "0000:01:00.0")
    for name in ("a", "v.io=a", "v.io/c=", "v.io/c/d=a", "v.io/c=a\n"):
        with pytest.raises(CdiError):
            parse_name(name)


def test_a_later_directory_wins_and_a_conflict_drops_the_device(tmp_path):
    etc, run = tmp_path / "etc", tmp_path / "run"
    write(etc, "a.json", spec({"env": ["A=etc"]}))
    write(run, "a.json", spec({"env": ["A=run"]}, containerEdits={"env": ["ALL=1", "A=spec"]}))
    write(run, "b.json", spec(name="b"))
    write(run, "b.yaml", spec(name="b"))
    write(run, "c.tmp", spec(name="c"))
    write(run, "d.json", spec({}, name="d"))
    os.mkfifo(run / "pipe.json")
    registry = Registry.load([etc, run, tmp_path / "missing"])
    assert registry.names == ["v.io/c=a"]
    assert sorted(path.name for path in registry.errors) == ["b.json", "b.yaml", "d.json"]
    assert registry.resolve(["v.io/c=a"] * 2).env == ["ALL=1", "A=run"]
    with pytest.raises(CdiError) as refusal:
        registry.resolve(["v.io/c=a", "v.io/c=b", "v.io/c=d"])
    assert refusal.value.cause == "unresolvable CDI devices v.io/c=b, v.io/c=d"


def test_a_link_is_not_a_device_node_unless_the_spec_gives_its_numbers(tmp_path):
    def resolve(**node):
        write(tmp_path, "a.json", spec({"deviceNodes": [node]}))
        return Registry.load([tmp_path]).resolve(["v.io/c=a"])

    link = tmp_path / "link"
    link.symlink_to("/dev/null")
    assert resolve(path="/dev/x", hostPath="/dev/null").device_nodes
    assert resolve(path=str(link), type="c", major=1, minor=3).device_nodes
    with pytest.raises(CdiError, match="not a device node"):
        resolve(path=str(link))
    with pytest.raises(CdiError, match="no such file"):
        resolve(path=str(tmp_path / "gone"))


def test_a_plain_file_stands_in_for_a_node_only_under_another_root(tmp_path):
    (tmp_path / "plain").touch()
    write(tmp_path, "a.json", spec({"deviceNodes": [{"path": "/plain"}]}))
    assert Registry.load([tmp_path]).resolve(["v.io/c=a"], host_root=tmp_path).device_nodes
    write(tmp_path, "a.json", spec({"deviceNodes": [{"path": f"{tmp_path}/plain"}]}))
    with pytest.raises(CdiError, match="not a device node"):
        Registry.load([tmp_path]).resolve(["v.io/c=a"])


LOOSE = """\
CDIVersion: 0.7.0
kind: v.io/c
annotations: {1: true}
devices:
- name: 0
  containeredits:
    additionalGIDs: [44]
    deviceNodes: [{path: /dev/a, major: 1.0}]
    hooks: [{hookName: prestart, path: /a, args: [1.5, false, null, 2026-01-01]}]
- {name: 1:30, containerEdits: {env: [A=1]}}
"""


def test_keys_of_any_case_and_bare_scalars_are_read_as_a_runtime_reads_them():
    read = parse_spec(LOOSE.encode())
    edits = read.devices[0].container_edits
    assert [device.name for device in read.devices] == ["0", "1:30"]
    assert read.annotations == {"1": "true"}
    assert (edits.additional_gids, edits.device_nodes[0].major) == ([44], 1)
    assert edits.hooks[0].args == ["1.5", "false", "", "2026-01-01"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("[44]", '["44"]'), ("1.0}", "1.5}"), ("GIDs", "Groups"), ("name: 0", "name: [0]")],
)
def test_what_a_runtime_does_not_convert_is_still_refused(right, wrong):
    with pytest.raises(CdiError, match="failed to parse"):
        parse_spec(LOOSE.replace(right, wrong).encode())


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(spec(name=0)).encode(),
        json.dumps(spec(name="0"), indent="\t").encode("utf-8-sig"),
        b"# generated\n" + json.dumps(spec(name="0")).encode(),
        LOOSE.encode(),
    ],
)
def test_a_json_file_is_read_as_leniently_as_yaml(tmp_path, data):
    (tmp_path / "a.json").write_bytes(data)
    assert "v.io/c=0" in Registry.load([tmp_path]).names


@pytest.mark.parametrize("encoding", ["utf-32", "utf-16-le"])
def test_an_encoding_that_a_runtime_does_not_read_is_refused(encoding):
    with pytest.raises(CdiError, match="encoding"):
        parse_spec(LOOSE.encode(encoding))


FORBIDDEN = ["\x7f", "\x80", "\x9f", "\ufffe", "\uffff"]
LINE_BREAKS = ["\x85", "\u2028", "\u2029"]


def with_value(text):
    return spec({"env": [f"A=a {text} b"]})


@pytest.mark.parametrize("character", FORBIDDEN)
def test_json_that_is_no_yaml_is_refused(character):
    with pytest.raises(CdiError, match="invalid YAML"):
        parse_spec(json.dumps(with_value(character), ensure_ascii=False).encode())


def test_a_character_that_is_escaped_as_two_is_refused():
    with pytest.raises(CdiError, match="surrogate"):
        parse_spec(json.dumps(with_value("\U0001f600")).encode())
    assert parse_spec(json.dumps(with_value(r"\ud83d\ude00")).encode())  # only backslashes


def test_a_raw_line_break_is_folded_as_a_runtime_folds_it():
    read = parse_spec(json.dumps(with_value("\x85"), ensure_ascii=False).encode())
    assert read.devices[0].container_edits.env == ["A=a b"]


def test_every_character_is_written_so_that_yaml_reads_it_back():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10010), 0x10FFFF]))
    assert yaml.safe_load(encode(with_value(text))) == with_value(text)
    assert parse_spec(encode(with_value(text))).devices[0].container_edits.env == [f"A=a {text} b"]


def test_only_what_yaml_cannot_carry_is_escaped():
    assert encode("é\xa0<\U0001f600") == '"é\xa0<\U0001f600"'.encode()
    assert all(encode(each).isascii() for each in FORBIDDEN + LINE_BREAKS)
