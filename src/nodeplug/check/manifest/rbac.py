"""What a manifest's roles allow its service account, as the RBAC authorizer decides it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nodeplug._lib.kube.objects import Object
from nodeplug.check.manifest import schema

_PATH = re.compile(
    r"/(?:api|apis/([^/]+))/[^/]+(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+)(/[^/]+)?.*)?"
)
_VERBS = {"GET": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_COLLECTION_VERBS = _VERBS | {"GET": "list", "DELETE": "deletecollection"}
_WATCH = re.compile(r"(^|&)watch=(?!(0|false)(&|$))", re.IGNORECASE)
_ONE_NAME = re.compile(r"(?:^|&)fieldSelector=(?:[^&]*,)?metadata\.name==?([^,&]+)")
_EVERYTHING = schema.PolicyRule(("*",), ("*",), ("*",))
_SELF_REVIEWS = ("selfsubjectaccessreviews", "selfsubjectrulesreviews", "selfsubjectreviews")
_FOR_EVERYONE = schema.PolicyRule(("create",), ("*",), _SELF_REVIEWS)


class Access(NamedTuple):
    verb: str
    group: str
    resource: str  # with its subresource
    namespace: str = ""
    name: str = ""

    @classmethod
    def of(cls, method: str, path: str, query: str) -> "Access | None":
        """None for discovery, the version and health, which every account may read."""
        if not (found := _PATH.fullmatch(path)):
            return None
        group, namespace, resource, name, below = found.groups("")
        verb = (_VERBS if name else _COLLECTION_VERBS).get(method, method.lower())
        if verb == "list":
            verb = "watch" if _WATCH.search(query) else verb
            name = selected[1] if (selected := _ONE_NAME.search(query)) else ""
        own = name if (group, resource) == ("", "namespaces") else namespace
        return cls(verb, group, resource + below, own, name)

    def __str__(self) -> str:
        resource, slash, below = self.resource.partition("/")
        return f"{self.verb} {resource}{'.' * bool(self.group)}{self.group}{slash}{below}"


@dataclass(frozen=True)
class Permissions:
    account: str
    rules: tuple[tuple[str, schema.PolicyRule], ...]  # each with its namespace, or "" for all
    unknown_roles: tuple[str, ...]  # bound to the account, but their rules are not in the manifest

    @classmethod
    def of(cls, objects: Sequence[Object], namespace: str, account: str) -> "Permissions":
        rules, unknown = [("", _FOR_EVERYONE)], []
        for scope, binding in bindings(objects, namespace):
            if not any(_is(subject, scope, namespace, account) for subject in binding.subjects):
                continue
            kind, name = binding.role_ref.kind, binding.role_ref.name
            item = schema.find(objects, kind, name, scope if kind == "Role" else None)
            role = schema.read(item, schema.Role) if item else None
            if role and not role.aggregation_rule:
                rules += [(scope, rule) for rule in role.rules]
            elif (kind, name) == ("ClusterRole", "cluster-admin"):
                rules.append((scope, _EVERYTHING))
            else:
                unknown.append(f"{kind} {name}")
        return cls(f"{namespace}/{account}", tuple(rules), tuple(unknown))

    def allows(self, access: Access) -> bool:
        _, slash, below = access.resource.partition("/")
        return any(
            scope in ("", access.namespace)
            and {"*", access.verb} & {*rule.verbs}
            and {"*", access.group} & {*rule.api_groups}
            and {"*", access.resource, f"*{slash}{below}"} & {*rule.resources}
            and (not rule.resource_names or access.name in rule.resource_names)
            for scope, rule in self.rules
        )


def bindings(objects: Sequence[Object], namespace: str) -> Iterator[tuple[str, schema.RoleBinding]]:
    """Each with the namespace in which it counts, or "" for all."""
    for item in objects:
        if item["kind"] == "ClusterRoleBinding":
            yield "", schema.read(item, schema.RoleBinding)
        elif item["kind"] == "RoleBinding":
            scope = item["metadata"].get("namespace") or namespace
            yield scope, schema.read(item, schema.RoleBinding)


def _is(subject: schema.Subject, scope: str, namespace: str, account: str) -> bool:
    if subject.kind == "ServiceAccount":
        return (subject.namespace or scope, subject.name) == (namespace, account)
    return (subject.kind, subject.name) in (
        ("User", f"system:serviceaccount:{namespace}:{account}"),
        ("Group", f"system:serviceaccounts:{namespace}"),
        ("Group", "system:serviceaccounts"),
        ("Group", "system:authenticated"),
    )
