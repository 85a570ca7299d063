import json

import pytest

from nodeplug._lib.host.yaml_loader import YamlError, load, load_all

BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_every_unicode_encoding_is_read(encoding):
    assert load_all("---\r\na:\tcafé\r\n---\r\n".encode(encoding)) == [{"a": "café"}]


@pytest.mark.parametrize("indent", [None, "\t"])
def test_json_means_what_it_means_to_a_json_parser(indent):
    value = {"a": [1e22, 1e-7, 1e300, -0.5, None, True, "1e3", "😀", "\\ud83d\\ude00"], "b": {}}
    assert load(json.dumps(value, indent=indent, separators=(",", ":")).encode()) == value


def test_scalars_are_read_as_go_reads_them():
    assert load(b"[2026-01-01, 1:30, =, 1e3, 0644]") == ["2026-01-01", "1:30", "=", 1000.0, 0o644]


def test_anchors_and_merges_work():
    assert load(b"a: &a {x: 1}\nb: {<<: *a, z: 2}")["b"] == {"x": 1, "z": 2}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(BOMB.encode(), "a million values", id="aliases"),
        (b"&a [*a]", "a million values"),
        pytest.param(b"[" * 1_000_000, "levels deep", id="deep"),
        (b"a: 1\nb: secret: 2", "in line 2"),
        (b"a: !!int secret", "invalid YAML"),
        (b"a: !!python/name:os.secret", "in line 1"),
        (b"a: *secret", "in line 1"),
        (b"a: secret\xe9", "not UTF-8"),
    ],
)
def test_bad_input_is_refused_without_being_quoted(data, cause):
    with pytest.raises(YamlError, match=cause) as refusal:
        load(data)
    assert "secret" not in str(refusal.value)
