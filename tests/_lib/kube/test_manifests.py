import json

import pytest

from nodeplug._lib.kube.manifests import parse_manifest, read_manifest, title
from nodeplug.errors import ConfigError

TEXT = """\
# a comment
---
kind: Namespace
metadata: {name: a}
---
---
kind: List
items:
  - {kind: Pod, metadata: {generateName: b-}}
  - {kind: PodList, items: [{kind: Pod, metadata: {name: c}}]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_documents_and_lists_as_people_save_them(tmp_path, encoding, newline):
    (path := tmp_path / "m.yaml").write_text(TEXT, encoding, newline=newline)
    assert list(map(title, read_manifest(path))) == ["Namespace a", "Pod b-", "Pod c"]


def test_json():
    pod = {"kind": "Pod", "metadata": {"name": "a"}}
    assert parse_manifest(json.dumps({"kind": "List", "items": [pod]}, indent="\t")) == [pod]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no object"),
        ("kind: List", "holds no object"),
        ("a: [", "neither YAML nor JSON"),
        ("- kind: Pod", "document 1 of the manifest is not an object with a kind"),
        ("kind: List\nitems: [3]", "item 1 of document 1"),
        ("kind: Pod\nmetadata: {name: 3}", "has no metadata.name"),
        ("kind: Pod\nmetadata: {name: a, namespace: 3}", "namespace"),
        ("#" * (1024 * 1024 + 1), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_manifest_is_named(text, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_manifest(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*gone.yaml: No such file"):
        read_manifest(tmp_path / "gone.yaml")
