"""The file that `--save` writes and `--from` reads."""

import json
from pathlib import Path

import msgspec

from nodeplug.doctor.facts import Facts
from nodeplug.doctor.free_text import without_free_text
from nodeplug.doctor.redaction import clean, cleaned
from nodeplug.host import text
from nodeplug.host.files import write_atomically
from nodeplug.model.errors import ConfigError

KIND = "nodeplug-doctor-facts"
VERSION = 1  # goes up only for a change that older readers would misread
CLUSTER_VERSION = 2  # they would take a whole cluster's facts for one node's
LARGEST = 16 << 20

_FIX = "pass a file that `nodeplug doctor --save` wrote; logs go to --log"


def save(facts: Facts, path: Path, *, with_text: bool = False) -> None:
    facts = facts if with_text else without_free_text(facts)
    version = CLUSTER_VERSION if facts.all_nodes else VERSION
    document = {"kind": KIND, "version": version, "facts": facts}
    data = msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(data)  # a rename would replace /dev/stdout itself
        else:
            write_atomically(path, data)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}", "give --save a file in a writable directory"
        ) from None
    if len(data) > LARGEST:
        raise ConfigError(
            f"{path} was written, but is over the {LARGEST >> 20} MiB that --from reads",
            "save one node's facts, with --node-name",
        )


def load(path: Path) -> Facts:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", _FIX) from None
    return decode(data, str(path))


def decode(data: bytes, name: str) -> Facts:
    if len(data) > LARGEST:
        raise ConfigError(f"{name} is larger than {LARGEST >> 20} MiB", _FIX)
    try:  # in a bug report, it comes in a code fence
        document = json.loads(text.decode(data).strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        raise ConfigError(f"{name} is not JSON, or is cut short", _FIX) from None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ConfigError(f"{name} does not hold a node's facts", _FIX)
    if (version := document.get("version")) not in (VERSION, CLUSTER_VERSION):
        raise ConfigError(
            f"{name} has format version {clean(repr(version))}, and this nodeplug reads up to "
            f"{CLUSTER_VERSION}",
            "read it with the nodeplug that saved it, or a newer one",
        )
    try:
        return cleaned(msgspec.convert(document.get("facts"), Facts))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(f"{name} is damaged: {clean(str(error))}", _FIX) from None
