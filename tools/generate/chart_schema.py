"""Derives the chart's rules for `devices` from the agent's. As a program, it writes them.

The agent's schema is for editors, and shows one spelling. The chart must install whatever the agent
reads: keys and words in any letter case, and an item for its list. What lies between settings is
beyond a schema's messages, and stands in templates/_devices.tpl.

The agent in turn learns the chart's own keys from here, so that it can read a values file.
"""

import json
import re
from pathlib import Path

from nodeplug.agent.config.settings import API, FACTS, IDLE_KEYS, RESOURCES, File
from tools.generate.manifests import CHART

_IN_SET = r"(\\[^/]|[^\\\]/-])"
_RANGES = rf"({_IN_SET}(-{_IN_SET})?)"
_GLOB = rf"^([^\[\\]|\\[^/]|\[(\^{_RANGES}+|(\\[^/]|[^\\\]/^-])(-{_IN_SET})?{_RANGES}*)\])*$"
_ADDRESS = r"^([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$"
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = rf"^\s*({_LABEL}(\.{_LABEL})*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?\s*$"
_NUMBER = r"^(\+?[0-9_]+(\.0+)?|0x[0-9a-f_]+)$"
_FLAG = ["true", "false", "yes", "no", "on", "off", "0", "1"]
_FILLED = {"pattern": r"\S"}
_EMPTY = {"type": ["null", "string", "array"], "pattern": r"^\s*$", "maxItems": 0}
_SKIPPING_NULLS = ("devices", "groups")
_CHART_KEYS = Path(__file__).parents[2] / "src/nodeplug/agent/config/chart_keys.py"

# Helm has read 0403 as 259 before the agent can see its spelling.
_QUOTED = {"vendor", "product", "serial", "class"}


def _any_case(pattern):
    """Also with spaces around. Editors read the schema too, and their patterns have no flags."""

    def both(found):
        part = found[0]
        if part[0] == "[" and part[1] != "^" and part.islower():
            return f"[{''.join(re.findall('[a-z](?:-[a-z])?', part)).upper()}{part[1:]}"
        return f"[{part.lower()}{part.upper()}]" if part.isalpha() else part

    inner = re.sub(r"\\.|\[(?:\\.|[^\]])*\]|[A-Za-z]", both, pattern.removeprefix("^"))
    return rf"^\s*({inner[:-1]})\s*$" if inner.endswith("$") else rf"^\s*{inner}"


def _unless(pattern, refusal):
    """Helm reports `refusal`, which says more than a pattern would."""
    return {"if": {"type": "string", "pattern": pattern}, "else": refusal}


def _words(words):
    return _any_case(f"^{'|'.join(words)}$")


def _scalar(schema, key):
    if "enum" in schema:
        return _unless(_words(schema["enum"]), schema)
    if "not" in schema:  # any name but the usual mistakes, for which the known names are the fix
        known, others = schema["anyOf"]
        mistake = {"type": "string", "pattern": schema["not"]["pattern"]}
        return {"if": mistake, "then": known, "else": _scalar(others, key)}
    if schema["type"] == "integer":
        return _unless(_any_case(_NUMBER), schema)
    if schema["type"] == "boolean":
        return _unless(_words(_FLAG), {"enum": [True, False, 0, 1]})
    if key in _QUOTED:
        schema = schema | {"type": "string"}
    elif schema["type"] == "string":
        schema = schema | {"type": ["string", "number"] if key in ("name", "driver") else "string"}
    if pattern := _ADDRESS if key in ("address", "parent") else schema.get("pattern"):
        schema = schema | {"pattern": _any_case(pattern)}
    return schema


def _setting(schema, path, definitions):
    key = path[-1]
    if "anyOf" in schema and schema["anyOf"][-1].get("type") == "array":
        schema = schema["anyOf"][-1]
    if schema.get("type") == "array":
        inner = _setting(schema["items"], path, definitions)
        definitions[name := ".".join(path)] = _optional(inner) if key in _SKIPPING_NULLS else inner
        item = {"$ref": f"#/definitions/{name}"}
        return {"if": {"type": "array"}, "then": {"items": item}, "else": item}
    if "properties" in schema:
        return _section(schema, path, definitions)
    if "propertyNames" in schema:  # for which Helm would not say where the mistake is
        names = {schema["propertyNames"]["pattern"]: schema["additionalProperties"]}
        return {"type": "object", "patternProperties": names, "additionalProperties": False}
    lenient = _scalar(
        {
            k: value
            for k, value in schema.items()
            if k not in ("description", "$comment", "minLength")
        },
        key,
    )
    if path == ("devices", "name"):
        return lenient | {"pattern": _NAME, "minimum": 0}
    if key in ("path", "name", "nodes", "cdi", "parentInterface"):
        return {"allOf": [lenient, _FILLED, {"pattern": _GLOB}]}
    return lenient


def _optional(schema):
    return {"if": {"type": "null"}, "else": schema}


def _or_empty(schema, rule):
    if rule == "if empty: default":
        return _optional(schema)
    if rule == "if empty: warning":
        return {"if": _EMPTY, "else": schema}
    return {"if": _EMPTY, "then": _must_be("filled in, or left out with its key"), "else": schema}


def _must_be(words):
    """A refusal that Helm words as "value must be ...", after the place."""
    return {"const": words}


def _section(schema, path, definitions):
    settings, needed = {}, []
    for key, inner in schema["properties"].items():
        pattern = _words([key])
        setting = _setting(inner, (*path, key), definitions)
        if key in schema["required"]:
            absent = {"propertyNames": {"not": {"pattern": pattern}}}
            needed.append({"if": absent, "then": {"required": [key]}})
        setting = _or_empty(setting, inner.get("$comment"))
        settings[pattern] = {"title": key, "description": inner["description"], **setting}
    keys = [*schema["properties"], *(IDLE_KEYS if path == ("devices",) else ())]
    only_known = {
        "patternProperties": {_words(keys): {}, r"^(x-|\$)": {}},
        "additionalProperties": _must_be(f"under a known key: {', '.join(schema['properties'])}"),
    }
    kind = ["object", "string"] if path[-1] == "paths" else "object"  # the template has the fix
    return {"type": kind, "patternProperties": settings, "allOf": [*needed, only_known]}


def _chart_keys(schema):
    keys = "".join(f'    "{key}",\n' for key in sorted(schema["properties"].keys() - File.fields()))
    about = "The Helm chart's own values. Generated by `make manifests`."
    return f'"""{about}"""\n\nCHART_KEYS = {{\n{keys}}}\n'


def files():
    """The text of each. In values.schema.json, all but these definitions is written by hand."""
    schema = json.loads((CHART / "values.schema.json").read_text())
    own = {k: v for k, v in schema["definitions"].items() if not k.startswith(("devices", "api"))}
    derived = {"api": _scalar(API.schema(), "api")}
    derived["devices-or-one"] = _setting(RESOURCES.schema(), ("devices",), derived)
    schema["definitions"] = own | derived
    documents = {"values.schema.json": schema, "facts.json": FACTS}
    texts = {CHART / name: json.dumps(value, indent=1) + "\n" for name, value in documents.items()}
    return texts | {_CHART_KEYS: _chart_keys(schema)}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
