"""The file of `--claim`, which holds a driver's parameters or a manifest, and the requests from it.

Many drivers refuse a claim without their configuration, or publish devices that only a selector
makes usable. So the checks' own claims are modelled on the user's.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodeplug._lib.kube.conversion import GROUP
from nodeplug._lib.kube.manifests import objects_in, read_documents
from nodeplug._lib.kube.objects import Object, at
from nodeplug._lib.kube.releases import Release
from nodeplug._lib.kube.selectors import SelectorError
from nodeplug.check.errors import UsageError
from nodeplug.check.options import CheckOptions, plain_parameters
from nodeplug.errors import ConfigError, NodeplugError
from nodeplug.kubelet.apiserver.schema import Features
from nodeplug.kubelet.claims import PublishedDevice, Request
from nodeplug.kubelet.scheduler.manifest import KINDS, TEMPLATE, Manifest, interpret
from nodeplug.kubelet.scheduler.requests import (
    DeviceRequest,
    Unallocatable,
    concerns,
    device_classes,
    spec_of_claim,
)

_FIX = "give the driver's parameters as a YAML or JSON object, or a manifest with a claim"


def with_claim_file(options: CheckOptions, path: Path) -> CheckOptions:
    """Raises UsageError. One set of parameters goes into every claim, whatever is around it."""
    try:
        documents = read_documents(path, _FIX)
        if not any(map(_is_of_kubernetes, documents)):
            if len(documents) != 1 or not isinstance(documents[0], dict):
                raise ConfigError(f"{path} does not hold exactly one set of parameters", _FIX)
            return replace(options, claim=plain_parameters(documents[0]))
        found = [each for document in documents for each in _parameters(document)]
        if len(found) == 1 and isinstance(found[0], dict):
            options = replace(options, claim=plain_parameters(found[0]))
        try:
            return _with_manifest(options, documents, path)
        except NodeplugError as error:
            if options.claim is None:
                raise
            return replace(options, no_manifest=f"only its parameters are used: {error.cause}")
    except NodeplugError as error:
        raise UsageError(error.cause, error.fix) from None


def _is_of_kubernetes(document: object) -> bool:
    """A driver's parameters often have a kind too, in a group of the driver's own."""
    version = at(document, "apiVersion")
    group = version.partition("/")[0] if isinstance(version, str) else ""
    return at(document, "kind") in (*KINDS, "List") or group in (GROUP, "apps", "batch")


def _with_manifest(options: CheckOptions, documents: list[object], path: Path) -> CheckOptions:
    objects = objects_in(documents, str(path))
    features = Features.of(Release.parse(options.kubernetes).minor, True, options.gates or {})
    rounds = interpret(objects, features).for_trying().rounds()
    if not any(plan.claims for plans in rounds for plan in plans):
        raise ConfigError(f"{path} holds no claim, template or class", _FIX)
    return replace(options, manifest=tuple(objects))


def _parameters(document: object) -> list[object]:
    if at(document, "kind") not in ("ResourceClaim", TEMPLATE):
        return []
    entries = at(at(document, "spec", "spec") or at(document, "spec"), "devices", "config")
    return [at(e, "opaque", "parameters") for e in entries] if isinstance(entries, list) else []


def like_the_manifests(
    plain: Request, manifest: Manifest, devices: Sequence[PublishedDevice]
) -> Request:
    """With the selectors, capacity and configuration of its first request that these can meet."""
    classes = device_classes(manifest.classes.values(), devices)
    for claim in (*manifest.claims.values(), *manifest.templates.values()):
        with contextlib.suppress(Unallocatable):  # the check of the manifest reports it
            wish = spec_of_claim("", claim["spec"], classes)
            for ask in (ask for asks in wish.requests for ask in asks):
                if any(map(where := _selecting(ask, plain), devices)):
                    own = [entry for entry in wish.config if concerns(entry, ask.name)]
                    return replace(
                        plain,
                        where=where,
                        capacity=ask.capacity,
                        config=_last(own, plain.driver),
                        class_config=_last(ask.class_config, plain.driver),
                    )
    return plain


def _selecting(ask: DeviceRequest, plain: Request) -> Callable[[PublishedDevice], bool]:
    def where(device: PublishedDevice) -> bool:
        try:
            matches = all(criterion.holds(device) for criterion in ask.criteria)
        except SelectorError:
            return False
        return matches and bool(plain.where is None or plain.where(device))

    return where


def _last(config: Sequence[Object], driver: str) -> Any:
    own = [entry for entry in config if at(entry, "opaque", "driver") == driver]
    return at(own[-1], "opaque", "parameters") if own else None
