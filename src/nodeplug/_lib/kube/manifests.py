"""Reading what people give kubectl: YAML or JSON, with several documents and Lists."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nodeplug._lib.host.yaml_loader import YamlError, load_all
from nodeplug._lib.kube.objects import Object, at
from nodeplug.errors import ConfigError

_MOST_BYTES = 1024 * 1024
_FIX = "give a file that `kubectl apply` takes"


def read_manifest(path: str | os.PathLike[str]) -> list[Object]:
    """Its objects, each with a `kind` and a `metadata`. Raises ConfigError."""
    return objects_in(read_documents(Path(path), _FIX), str(path))


def parse_manifest(text: str) -> list[Object]:
    source = "the manifest"
    return objects_in(_documents(text.encode(errors="replace"), source, _FIX), source)


def read_documents(path: Path, fix: str) -> list[object]:
    try:
        with path.open("rb") as file:
            return _documents(file.read(_MOST_BYTES + 1), str(path), fix)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", fix) from None


def objects_in(documents: Iterable[object], source: str) -> list[Object]:
    found = [
        each
        for number, document in enumerate(documents, 1)
        for each in _unlisted(document, f"document {number} of {source}")
    ]
    if not found:
        raise ConfigError(f"{source} holds no object", _FIX)
    return found


def title(item: Object) -> str:
    """How a message names an object."""
    return f"{item['kind']} {item['metadata'].get('name') or item['metadata']['generateName']}"


def _documents(data: bytes, source: str, fix: str) -> list[object]:
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"{source} is larger than 1 MiB", fix)
    try:
        return load_all(data)
    except YamlError as error:
        raise ConfigError(f"{source} is neither YAML nor JSON: {error}", fix) from None


def _unlisted(document: object, place: str) -> Iterator[Object]:
    if not isinstance(document, dict) or not isinstance(kind := document.get("kind"), str):
        raise ConfigError(f"{place} is not an object with a kind", _FIX)
    if kind.endswith("List") and isinstance(items := document.get("items") or [], list):
        for number, item in enumerate(items, 1):
            yield from _unlisted(item, f"item {number} of {place}")
        return
    name = at(document, "metadata", "name") or at(document, "metadata", "generateName")
    if not (name and isinstance(name, str)):
        raise ConfigError(f"{place} has no metadata.name", f"name the {kind}")
    if not isinstance(at(document, "metadata", "namespace") or "", str):
        raise ConfigError(f"the namespace in {place} is not text", "put it in quotes")
    yield document
