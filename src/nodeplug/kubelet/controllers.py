"""What a cluster's controllers do with a manifest: from its objects to pods bound to the node.

`create` stores the objects, and `place` makes a pod's claims from their templates and has them
allocated and reserved. An extended resource that DRA provides becomes one more claim.
"""

import logging
import os
from collections.abc import Mapping, Sequence

from nodeplug._lib.kube.manifests import objects_in, parse_manifest, read_manifest
from nodeplug._lib.kube.objects import CLASS_PREFIX, Object, list_at
from nodeplug.errors import ConfigError
from nodeplug.kubelet.apiserver.schema import CLAIM, CLASS, Features
from nodeplug.kubelet.claims import Claim
from nodeplug.kubelet.node import Node
from nodeplug.kubelet.pods import ClaimUse, Container, Pod
from nodeplug.kubelet.scheduler.manifest import (
    ContainerPlan,
    Key,
    Manifest,
    PodPlan,
    interpret,
    refuse_admin_access,
)
from nodeplug.kubelet.scheduler.requests import Unallocatable

Source = str | os.PathLike[str] | Mapping[str, object]

_log = logging.getLogger("nodeplug")
_EXTENDED_FIX = "under DRA, such a name needs a DeviceClass and the gate DRAExtendedResource"
_LONGEST_STEM = 246  # with its random end, a claim's name has at most 253 characters
_EXTENDED = "extended-resources"  # the pod's name for the claim that stands in for them


def read(sources: Sequence[Source], features: Features) -> Manifest:
    """A string is a path, unless it has several lines."""
    objects: list[Object] = []
    for source in sources:
        if isinstance(source, str) and "\n" in source:
            objects += parse_manifest(source)
        elif isinstance(source, str | os.PathLike):
            objects += read_manifest(source)
        else:
            objects += objects_in([source], "the arguments")
    return interpret(objects, features)


class Controllers:
    """Namespaces and templates live here, since the embedded API server has neither."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._namespaces: dict[str, Object] = {}
        self._templates: dict[Key, Object] = {}

    async def create(self, manifest: Manifest) -> None:
        """All but its pods. What can be refused is refused before anything is made."""
        await self._refuse_what_cannot_be(manifest)
        for warning in manifest.warnings:
            _log.warning("%s", warning)
        if manifest.taint_rules:
            await self._node.scheduler.add_taint_rules(manifest.taint_rules)
        self._namespaces |= manifest.namespaces
        self._templates |= manifest.templates
        for name, body in manifest.classes.items():
            api = self._node.api
            await (api.update if await api.get(CLASS.name, name) else api.create)(CLASS.name, body)
        for (namespace, name), body in manifest.claims.items():
            if not await self._node.api.get(CLAIM.name, name, namespace):
                await self._node.api.create(CLAIM.name, body)

    async def schedule(self, plan: PodPlan, timeout: float | None) -> Pod:
        what = f"room for pod {plan.name}"
        return await self._node.wait_to_schedule(lambda: self.bind(plan), what, timeout)

    async def bind(self, plan: PodPlan) -> Pod:
        self._node.add_pod(pod := await self.place(plan))
        return pod

    async def place(self, plan: PodPlan) -> Pod:
        """Allocates and reserves its claims. Raises Unallocatable, and then changes nothing."""
        classes = await self._classes_of_resources(plan)
        for name in (name for each in plan.containers for name in each.resources):
            if name.startswith(CLASS_PREFIX) and name not in classes:
                raise Unallocatable(f"nothing provides {name}", _EXTENDED_FIX)
        by_plugins = Pod(plan.name, [_container(each, classes) for each in plan.containers])
        if not self._node.fits(by_plugins):
            raise _shortage(by_plugins)
        wanted = {
            name: _generated(plan, name, self._templates[plan.namespace, source.name])
            if source.is_template
            else {"metadata": {"namespace": plan.namespace, "name": source.name}}
            for name, source in plan.claims.items()
        }
        if classes:
            wanted[_EXTENDED] = _generated(plan, _EXTENDED, _standing_in(plan, classes))
        own = await self._node.scheduler.allocate_for_pod(list(wanted.values())) if wanted else []
        claims = dict(zip(wanted, own, strict=True))
        containers = [
            _container(each, classes, _uses(each, number, claims, classes))
            for number, each in enumerate(plan.containers)
        ]
        pod = Pod(plan.name, containers, namespace=plan.namespace, host_network=plan.host_network)
        pod.own_claims = own
        for claim in pod.claims:
            await self._node.scheduler.reserve(claim, pod.name, pod.uid)
        return pod

    async def _refuse_what_cannot_be(self, manifest: Manifest) -> None:
        namespaces, version = self._namespaces | manifest.namespaces, self._node.version
        for (namespace, _), claim in (*manifest.claims.items(), *manifest.templates.items()):
            if namespace in namespaces:  # any other is taken to exist, with the labels it needs
                refuse_admin_access(claim, namespaces[namespace], version.minor)
        for (namespace, name), claim in manifest.claims.items():
            existing = await self._node.api.get(CLAIM.name, name, namespace)
            if existing and existing["spec"] != claim["spec"]:
                raise ConfigError(
                    f"claim {name} exists with another spec", "delete it, or use another name"
                )
        taken = [(pod.namespace, pod.name) for pod in self._node.pods]
        for plan in manifest.pods:
            if (plan.namespace, plan.name) in taken:
                raise ConfigError(f"pod {plan.name} exists already", "use another name")
            taken.append((plan.namespace, plan.name))
            if any(container.sidecar for container in plan.containers):
                self._node.require_sidecars()
            await self._refuse_missing_claims(plan, manifest)

    async def _refuse_missing_claims(self, plan: PodPlan, manifest: Manifest) -> None:
        for name, source in plan.claims.items():
            key = (plan.namespace, source.name)
            if source.is_template:
                claim = manifest.templates.get(key) or self._templates.get(key)
            else:
                claim = manifest.claims.get(key) or await self._node.api.get(
                    CLAIM.name, source.name, plan.namespace
                )
            if claim is None:
                kind = "ResourceClaimTemplate" if source.is_template else CLAIM.name
                raise ConfigError(
                    f"pod {plan.name}: the namespace {plan.namespace} has no {kind} {source.name}",
                    "add it to the manifest, in the pod's namespace",
                )
            requests = [
                "",
                *(each["name"] for each in list_at(claim, "spec", "devices", "requests")),
            ]
            for used, request in (use for each in plan.containers for use in each.claims):
                if used == name and request not in requests:
                    raise ConfigError(
                        f"pod {plan.name}: {source.name} has no request {request}",
                        f"use {' or '.join(requests[1:])}",
                    )

    async def _classes_of_resources(self, plan: PodPlan) -> dict[str, str]:
        """For the extended resources that DRA provides, since no device plugin does."""
        names = {name for each in plan.containers for name in each.resources}
        names -= self._node.resources.keys()
        if not (names and self._node.features.gates.get("DRAExtendedResource")):
            return {}
        classes = await self._node.scheduler.classes()
        provided = {each.extended_resource: name for name, each in classes.items()}
        provided |= {CLASS_PREFIX + name: name for name in classes}
        return {name: provided[name] for name in sorted(names) if name in provided}


def _shortage(pod: Pod) -> Unallocatable:
    wanted = " and ".join(f"{count} of {name}" for name, count in pod.demand.items())
    return Unallocatable(
        f"it needs {wanted}, which no device plugin offers or has free",
        f"ask for what the node has; {_EXTENDED_FIX}",
    )


def _generated(plan: PodPlan, name: str, template: Object) -> Object:
    stem = f"{plan.name}-{name}"[:_LONGEST_STEM].rstrip(".")
    meta = {"namespace": plan.namespace, "name": f"{stem}-{os.urandom(3).hex()}"}
    return {"metadata": {**template.get("metadata", {}), **meta}, "spec": template["spec"]}


def _requests_for(container: ContainerPlan, number: int, classes: Mapping[str, str]) -> Object:
    """By the names that the scheduler gives them."""
    return {
        f"container-{number}-request-{index}": {
            "deviceClassName": classes[name],
            "count": container.resources[name],
        }
        for index, name in enumerate(sorted(container.resources))
        if name in classes
    }


def _standing_in(plan: PodPlan, classes: Mapping[str, str]) -> Object:
    requests = [
        {"name": name, "exactly": exactly}
        for number, container in enumerate(plan.containers)
        for name, exactly in _requests_for(container, number, classes).items()
    ]
    return {"spec": {"devices": {"requests": requests}}}


def _uses(
    container: ContainerPlan, number: int, claims: Mapping[str, Claim], classes: Mapping[str, str]
) -> list[ClaimUse]:
    extended = [(_EXTENDED, request) for request in _requests_for(container, number, classes)]
    return [(claims[name], request) for name, request in (*container.claims, *extended)]


def _container(
    plan: ContainerPlan, classes: Mapping[str, str], uses: Sequence[ClaimUse] = ()
) -> Container:
    resources = {name: count for name, count in plan.resources.items() if name not in classes}
    return Container(plan.name, resources, claims=uses, init=plan.init, sidecar=plan.sidecar)
