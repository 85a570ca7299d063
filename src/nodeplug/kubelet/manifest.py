"""What a manifest's objects mean for one node. What is not modelled is refused by name. No I/O."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from nodeplug.apiserver.canonical import Canonicalizer
from nodeplug.apiserver.claim_rules import alternatives
from nodeplug.apiserver.kinds import CLAIM, CLASS, Features, Kind
from nodeplug.apiserver.registry import ObjectRegistry
from nodeplug.apiserver.schema import schema
from nodeplug.apiserver.spelling import as_python
from nodeplug.apiserver.store import Store
from nodeplug.kube import releases
from nodeplug.kube.conversion import GROUP, VERSIONS
from nodeplug.kube.errors import ApiError
from nodeplug.kube.manifests import title
from nodeplug.kube.objects import Object, at, list_at
from nodeplug.kube.selectors import SelectorError, compile_selector
from nodeplug.kubelet.pod_plans import (
    MOST_PODS,
    WORKLOADS,
    ClaimSource,
    ContainerPlan,
    Fields,
    PodPlan,
    claim_sources,
    pod_plans,
)
from nodeplug.model.errors import ConfigError

TEMPLATE = "ResourceClaimTemplate"
TAINT_RULE = "DeviceTaintRule"
POD_GROUP = "PodGroup"
KINDS = ("Namespace", CLASS.name, TAINT_RULE, CLAIM.name, TEMPLATE, *WORKLOADS, POD_GROUP)

_METADATA = """name generateName namespace labels annotations creationTimestamp finalizers
    deletionGracePeriodSeconds deletionTimestamp generation managedFields ownerReferences
    resourceVersion selfLink uid"""
_TOGETHER = "apply a group together with its pods and templates"

Key = tuple[str, str]  # a namespace and a name


@dataclass
class Manifest:
    """Objects are valid and in v1 form. A template is kept as the claim that it makes."""

    namespaces: dict[str, Object] = field(default_factory=dict)  # their labels
    classes: dict[str, Object] = field(default_factory=dict)
    taint_rules: dict[str, Object] = field(default_factory=dict)  # their specs
    claims: dict[Key, Object] = field(default_factory=dict)
    templates: dict[Key, Object] = field(default_factory=dict)
    pods: list[PodPlan] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def for_trying(self) -> "Manifest":
        """If it has only classes, a copy with a template for each."""
        if self.pods or self.claims or self.templates:
            return self
        templates: dict[Key, Object] = {}
        for name in self.classes:
            request = {"name": "device", "exactly": {"deviceClassName": name}}
            templates["default", name] = {"spec": {"devices": {"requests": [request]}}}
        return replace(self, templates=templates)

    def rounds(self) -> list[list[PodPlan]]:
        """Its pods together, then a pod for each claim that none of them uses."""
        used = {(pod.namespace, source) for pod in self.pods for source in pod.claims.values()}
        main = ContainerPlan("main", {}, [("claim", "")])
        return [self.pods] + [
            [PodPlan(f"for-{name}", namespace, [main], {"claim": source})]
            for is_template, keys in ((False, self.claims), (True, self.templates))
            for namespace, name in keys
            if (namespace, source := ClaimSource(name, is_template)) not in used
        ]


def interpret(objects: Iterable[Object], features: Features) -> Manifest:
    """Raises ConfigError for what a cluster would refuse, and for what is not modelled."""
    manifest, groups = Manifest(), {}
    for item in objects:
        kind, meta = item["kind"], Fields(title(item), "", item).part("metadata")
        name = meta.get("name", "") or meta.get("generateName", "") + os.urandom(3).hex()
        if kind not in KINDS:
            raise ConfigError(
                f"{title(item)}: the kind {kind} is not modelled",
                f"leave it out; these are: {', '.join(KINDS)}",
            )
        namespace = meta.only(_METADATA.split()).get("namespace", "") or "default"
        key = (meta.dns_name("namespace", namespace), meta.dns_name("name", name, dotted=True))
        version = _version(item, features, manifest.warnings)
        if kind == "Namespace":
            manifest.namespaces[name] = meta.part("labels").values
        elif kind == POD_GROUP:
            groups[key] = Fields(title(item), "", item).part("spec")
        elif kind == TAINT_RULE:
            manifest.taint_rules[name] = _taint_rule(item, features)
        elif kind == CLASS.name:
            manifest.classes[name] = _validated(CLASS, item, item, key, version, features)
        elif kind == CLAIM.name:
            _add(manifest.claims, key, _validated(CLAIM, item, item, key, version, features))
        elif kind == TEMPLATE:
            claim = Fields(title(item), "", item).part("spec").only(("metadata", "spec")).values
            _add(manifest.templates, key, _validated(CLAIM, item, claim, key, version, features))
        else:
            manifest.pods += pod_plans(item, name, key[0])
        if len(manifest.pods) > MOST_PODS:
            raise ConfigError(f"the manifest has more than {MOST_PODS} pods", "run fewer at once")
    for key, group in groups.items():
        _share_within_group(manifest, key, group)
    for pod in manifest.pods:
        if pod.group and (pod.namespace, pod.group) not in groups:
            raise ConfigError(f"pod {pod.name}: there is no PodGroup {pod.group}", _TOGETHER)
    return manifest


def _add(claims: dict[Key, Object], key: Key, claim: Object) -> None:
    """A spec cannot be changed, so a cluster would refuse the second."""
    if claims.setdefault(key, claim)["spec"] != claim["spec"]:
        raise ConfigError(f"{key[1]} is given twice, with different specs", "rename one of them")


def _share_within_group(manifest: Manifest, key: Key, spec: Fields) -> None:
    """A template that a group and its pods both name makes one claim for all of them."""
    namespace, group = key
    spec.only(("schedulingPolicy", "resourceClaims"))
    members = [pod for pod in manifest.pods if (pod.namespace, pod.group) == key]
    gang = spec.part("schedulingPolicy").only(("basic", "gang")).part("gang").only(("minCount",))
    if len(members) < gang.get("minCount", 0):
        raise gang.error("minCount", f"is more than its {len(members)} pods", _TOGETHER)
    for name, source in claim_sources(spec).items():
        if not source.is_template:
            continue
        if not (template := manifest.templates.get((namespace, source.name))):
            raise spec.error("resourceClaims", f"names no template here: {source.name}", _TOGETHER)
        shared = ClaimSource(f"{group}-{name}", is_template=False)
        meta = {**template["metadata"], "name": shared.name}
        manifest.claims[namespace, shared.name] = {**template, "metadata": meta}
        for pod in members:
            if pod.claims.get(name) == source:
                pod.claims[name] = shared


def refuse_admin_access(claim: Object, labels: Object, minor: int) -> None:
    """As an API server does, in a namespace that has these labels."""
    domain = "k8s.io" if minor in releases.SHORT_ADMIN_LABEL else "kubernetes.io"
    label, meta = f"resource.{domain}/admin-access", claim["metadata"]
    wanted = any(each.get("adminAccess") for each, _ in alternatives(claim))
    if wanted and minor in releases.GUARDS_ADMIN_ACCESS and labels.get(label) != "true":
        raise ConfigError(
            f"{meta['name']} asks for adminAccess, which the namespace {meta['namespace']} forbids",
            f'label the namespace {label}: "true"',
        )


def _version(item: Object, features: Features, warnings: list[str]) -> str:
    given, kind = item.get("apiVersion"), item["kind"]
    if kind in WORKLOADS or kind == "Namespace":
        possible = usual = [WORKLOADS.get(kind, "v1")]
    elif kind == POD_GROUP:
        if features.minor not in releases.HAS_POD_GROUPS:
            raise ConfigError(f"{title(item)}: this Kubernetes has none", "choose 1.36 or newer")
        possible, usual = ["scheduling.k8s.io/v1alpha2"], []
    elif not features.dra_versions:
        raise ConfigError(
            f"{title(item)}: Kubernetes 1.{features.minor} has no DRA", "choose 1.32 or newer"
        )
    elif kind == TAINT_RULE:  # it has had one shape in all of its versions
        possible = usual = [f"{GROUP}/{version}" for version in (*VERSIONS, "v1alpha3")]
    else:
        newest = min(map(VERSIONS.index, features.dra_versions))
        possible = [f"{GROUP}/{version}" for version in VERSIONS[newest:]]
        usual = [f"{GROUP}/{version}" for version in features.dra_versions]
    if given not in possible:
        raise ConfigError(
            f"{title(item)}: Kubernetes 1.{features.minor} does not serve it as {given}"
            if given
            else f"{title(item)}: apiVersion is missing",
            f"write apiVersion: {(usual or possible)[0]}, or choose another version of Kubernetes",
        )
    warning = f"Kubernetes 1.{features.minor} serves {given} only if that is turned on"
    if given not in usual and warning not in warnings:
        warnings.append(warning)
    return str(given).rpartition("/")[2]


def _validated(
    kind: Kind, owner: Object, body: Object, key: Key, version: str, features: Features
) -> Object:
    given = Fields(title(owner), "", body)
    given.only(("apiVersion", "kind", "metadata", "spec", "status"))
    meta = {each: at(body, "metadata", each) for each in ("labels", "annotations")}
    body = {"metadata": {**meta, "namespace": key[0], "name": key[1]}, "spec": body.get("spec")}
    reader = Canonicalizer(schema(version, features.minor), features.gates)
    registry = ObjectRegistry(Store(lambda change: None), features, dry_run=True)
    try:
        reader.message(body, kind.name)
        for path in reader.unknown:
            raise given.error(
                path,
                f"is no field of {GROUP}/{version} in Kubernetes 1.{features.minor}",
                "correct its name or its place, or choose a newer version",
            )
        for path, gate in reader.gated.items():
            raise given.error(path, f"needs the gate {gate}, which is off", _turn_on(gate))
        item, _ = registry.read(kind, body, version)
        registry.create(kind, item)
        parents = [each for each, _ in alternatives(item)] if kind is CLAIM else [item["spec"]]
        for selector in (each for parent in parents for each in list_at(parent, "selectors")):
            compile_selector(selector["cel"]["expression"])
    except ApiError as error:
        raise ConfigError(f"{title(owner)}: {error.message}", "correct that field") from None
    except SelectorError as error:
        raise ConfigError(f"{title(owner)}: {error.cause}", error.fix) from None
    return as_python(item)


def _taint_rule(item: Object, features: Features) -> Object:
    spec = Fields(title(item), "", item).part("spec").only(("deviceSelector", "taint"))
    if not features.gates.get(gate := "DRADeviceTaints"):
        raise spec.error("taint", f"needs the gate {gate}, which is off", _turn_on(gate))
    taint = spec.part("taint").only(("key", "value", "effect", "timeAdded"))
    if taint.required("effect") not in ("None", "NoSchedule", "NoExecute"):
        raise taint.error("effect", "is unknown", "write NoSchedule, NoExecute or None")
    rule: Object = {"taint": {**taint.values, "key": taint.required("key")}}
    rule["taint"]["value"] = taint.get("value", "")
    if spec.values.get("deviceSelector") is not None:
        rule["deviceSelector"] = (
            spec.part("deviceSelector").only(("driver", "pool", "device")).values
        )
    return rule


def _turn_on(gate: str) -> str:
    return f"turn it on, as with --gates {gate}=true"
