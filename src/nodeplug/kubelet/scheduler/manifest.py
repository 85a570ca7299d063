"""What a manifest's objects mean for one node. No I/O.

A Pod, Job or Deployment becomes the plans of its pods, as far as devices go. Claims and classes
pass through the API server's own validation. What is not modelled is refused by name, since to
ignore it would pass a manifest that behaves otherwise on a cluster.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from nodeplug._lib.kube import releases
from nodeplug._lib.kube.conversion import GROUP, VERSIONS
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.manifests import title
from nodeplug._lib.kube.objects import CLASS_PREFIX, Object, at, list_at
from nodeplug._lib.kube.quantity import parse_quantity
from nodeplug._lib.kube.selectors import SelectorError, compile_selector
from nodeplug._names import is_dns_label, is_dns_subdomain, resource_name_problem
from nodeplug.errors import ConfigError
from nodeplug.kubelet.apiserver.codec import Canonicalizer, as_python
from nodeplug.kubelet.apiserver.registry import ObjectRegistry, Store
from nodeplug.kubelet.apiserver.schema import CLAIM, CLASS, Features, Kind, schema
from nodeplug.kubelet.apiserver.validation import alternatives

T = TypeVar("T")

WORKLOADS = {"Pod": "v1", "Job": "batch/v1", "Deployment": "apps/v1"}
MOST_PODS = 110  # a kubelet's default
# What is read, and what changes neither where a pod goes nor which devices it gets.
_KEYS = {
    "Pod": """containers initContainers resourceClaims hostNetwork schedulingGroup
        activeDeadlineSeconds automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks
        hostAliases hostIPC hostPID hostUsers hostname imagePullSecrets os preemptionPolicy priority
        priorityClassName readinessGates resources restartPolicy securityContext serviceAccount
        serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
        terminationGracePeriodSeconds tolerations volumes""",
    "Container": """name resources restartPolicy args command env envFrom image imagePullPolicy
        lifecycle livenessProbe ports readinessProbe resizePolicy securityContext startupProbe
        stdin stdinOnce terminationMessagePath terminationMessagePolicy tty volumeDevices
        volumeMounts workingDir""",
    "Job": """template parallelism completions activeDeadlineSeconds backoffLimit
        backoffLimitPerIndex completionMode manualSelector maxFailedIndexes podFailurePolicy
        podReplacementPolicy selector successPolicy ttlSecondsAfterFinished""",
    "Deployment": """template replicas minReadySeconds progressDeadlineSeconds
        revisionHistoryLimit selector strategy""",
}
_DEFAULTS = {"schedulerName": "default-scheduler"}  # which `kubectl get` prints
_KINDS_OF_VALUE = {dict: "an object", list: "a list", str: "text", int: "a number", bool: "true"}
TEMPLATE = "ResourceClaimTemplate"
TAINT_RULE = "DeviceTaintRule"
POD_GROUP = "PodGroup"
KINDS = ("Namespace", CLASS.name, TAINT_RULE, CLAIM.name, TEMPLATE, *WORKLOADS, POD_GROUP)
_METADATA = """name generateName namespace labels annotations creationTimestamp finalizers
    deletionGracePeriodSeconds deletionTimestamp generation managedFields ownerReferences
    resourceVersion selfLink uid"""
_TOGETHER = "apply a group together with its pods and templates"
Key = tuple[str, str]  # a namespace and a name


class ClaimSource(NamedTuple):
    name: str
    is_template: bool


@dataclass(frozen=True)
class ContainerPlan:
    name: str
    resources: Mapping[str, int]  # the extended ones
    claims: Sequence[tuple[str, str]] = ()  # the pod's name for a claim, and a request or ""
    init: bool = False
    sidecar: bool = False


@dataclass(frozen=True)
class PodPlan:
    name: str
    namespace: str
    containers: Sequence[ContainerPlan]
    claims: dict[str, ClaimSource]  # by the pod's name for each
    host_network: bool = False
    group: str = ""  # its PodGroup


class Fields:
    """A part of an object, whose errors name the place."""

    def __init__(self, owner: str, path: str, value: object) -> None:
        self._owner, self._path = owner, path
        if not isinstance(value, dict):
            raise self.error("", "is not an object", "compare it with Kubernetes' reference")
        self.values: Object = value

    def error(self, key: str, problem: str, fix: str) -> ConfigError:
        return ConfigError(f"{self._owner}: {self._at(key)} {problem}", fix)

    def only(self, known: Collection[str]) -> "Fields":
        for key, value in self.values.items():
            if key not in known and value and value != _DEFAULTS.get(key):
                raise self.error(key, "is unknown or not modelled", "correct it, or leave it out")
        return self

    def get(self, key: str, default: T) -> T:
        value = self.values.get(key)
        if value is not None and type(value) is not type(default):
            raise self.error(key, f"is not {_KINDS_OF_VALUE[type(default)]}", "correct it")
        return default if value is None else value

    def required(self, key: str) -> str:
        if not (text := self.get(key, "")):
            raise self.error(key, "is missing", "add it")
        return text

    def dns_name(self, key: str, name: str = "", *, dotted: bool = False) -> str:
        """`name`, or else the field itself, if Kubernetes would take it."""
        if not (is_dns_subdomain if dotted else is_dns_label)(name := name or self.required(key)):
            fix = f"use at most {253 if dotted else 63} lower-case letters, digits and dashes"
            raise self.error(key, "is no DNS name", fix)
        return name

    def part(self, key: str) -> "Fields":
        return Fields(self._owner, self._at(key), self.get(key, {}))

    def each(self, key: str) -> list["Fields"]:
        items: list[Any] = self.get(key, [])
        return [Fields(self._owner, f"{self._at(key)}[{i}]", item) for i, item in enumerate(items)]

    def _at(self, key: str) -> str:
        return ".".join(str(part) for part in (self._path, key) if part != "")


def pod_plans(item: Object, name: str, namespace: str) -> list[PodPlan]:
    """No container ends here, so a Job has only the pods that it would start with."""
    kind = item["kind"]
    spec = Fields(title(item), "", item).only(("apiVersion", "kind", "metadata", "spec", "status"))
    spec = spec.part("spec").only(_KEYS[kind].split())
    if kind == "Pod":
        return [_plan(spec, name, namespace)]
    key = "replicas" if kind == "Deployment" else "parallelism"
    copies = min(wanted := spec.get(key, 1), spec.get("completions", wanted))
    if not 0 <= copies <= MOST_PODS:
        raise spec.error(key, f"is {copies}", f"a node runs 0 to {MOST_PODS} pods")
    pod = spec.part("template").only(("metadata", "spec")).part("spec").only(_KEYS["Pod"].split())
    return [_plan(pod, f"{name}-{number}", namespace) for number in range(copies)]


def claim_sources(spec: Fields) -> dict[str, ClaimSource]:
    claims: dict[str, ClaimSource] = {}
    for entry in spec.each("resourceClaims"):
        entry.only(("name", "resourceClaimName", "resourceClaimTemplateName"))
        claim, template = (entry.get(f"resourceClaim{key}Name", "") for key in ("", "Template"))
        if bool(claim) == bool(template):
            fix = "give resourceClaimName or resourceClaimTemplateName"
            raise entry.error("", "does not name exactly one claim", fix)
        if entry.dns_name("name") in claims:
            raise entry.error("name", "is used twice", "give each claim its own")
        claims[entry.required("name")] = ClaimSource(claim or template, bool(template))
    return claims


def _plan(spec: Fields, name: str, namespace: str) -> PodPlan:
    claims = claim_sources(spec)
    group = spec.part("schedulingGroup").only(("podGroupName",)).get("podGroupName", "")
    shared = spec.part("resources").only(("limits", "requests"))
    for amounts in (shared.part("limits"), shared.part("requests")):
        for resource in _extended(amounts):
            raise amounts.error(resource, "is not for a whole pod", "ask for it in a container")
    containers = [
        _container(each, claims, init=key == "initContainers")
        for key in ("initContainers", "containers")
        for each in spec.each(key)
    ]
    if not spec.each("containers"):
        raise spec.error("containers", "is missing", "add a container")
    if len({each.name for each in containers}) < len(containers):
        raise spec.error("containers", "has a name twice", "give each container its own")
    return PodPlan(name, namespace, containers, claims, spec.get("hostNetwork", False), group)


def _container(container: Fields, claims: Collection[str], *, init: bool) -> ContainerPlan:
    container.only(_KEYS["Container"].split())
    resources = container.part("resources").only(("limits", "requests", "claims"))
    limits, requests = resources.part("limits"), resources.part("requests")
    for name, count in _extended(requests).items():
        if _extended(limits).get(name) != count:
            raise requests.error(name, "differs from its limit", "give devices under limits")
    uses = []
    for use in resources.each("claims"):
        if use.only(("name", "request")).required("name") not in claims:
            raise use.error("name", "is not among the pod's resourceClaims", "add it there")
        uses.append((use.required("name"), use.get("request", "")))
    sidecar = init and container.get("restartPolicy", "") == "Always"
    return ContainerPlan(container.dns_name("name"), _extended(limits), uses, init, sidecar)


def _extended(amounts: Fields) -> dict[str, int]:
    """CPU, memory and their like are left out: this node has as much as is asked for."""
    counts = {}
    for name, amount in amounts.values.items():
        if "/" not in str(name):
            if not str(name).startswith(("cpu", "memory", "ephemeral-storage", "hugepages-")):
                raise amounts.error(name, "is no resource", "a device's is written domain/name")
            continue
        if not name.startswith(CLASS_PREFIX) and (problem := resource_name_problem(name)):
            raise amounts.error(name, f"is no extended resource: {problem}", "correct the name")
        try:
            count = parse_quantity(str(amount))
        except ValueError:
            raise amounts.error(name, "is not a quantity", "ask for a whole number") from None
        if count < 0 or count.denominator != 1:
            raise amounts.error(name, f"is {amount}", "ask for a whole number")
        if count:
            counts[name] = int(count)
    return counts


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
