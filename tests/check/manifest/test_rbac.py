from types import SimpleNamespace

import pytest

from nodeplug._lib.kube.manifests import parse_manifest, read_manifest
from nodeplug._lib.kube.releases import Release
from nodeplug.check.checks import manifests
from nodeplug.check.errors import Fail
from nodeplug.check.manifest import schema
from nodeplug.check.manifest.rbac import Access, Permissions
from tests.check.support import MANIFEST

ROLES = """
kind: Role
metadata: {name: own}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [mine], verbs: ["*"]}
  - {apiGroups: ["*"], resources: ["*/status", nodes], verbs: [patch]}
---
kind: RoleBinding
metadata: {name: own}
roleRef: {kind: Role, name: own}
subjects: [{kind: Group, name: "system:serviceaccounts:vendor"}]
---
kind: ClusterRoleBinding
metadata: {name: of-another}
roleRef: {kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: cards, namespace: other}]
"""


@pytest.mark.parametrize(
    ("request_line", "allowed"),
    [
        ("GET /api/v1/nodes/node-1", True),
        ("GET /api/v1/nodes", False),
        ("PATCH /api/v1/nodes/node-1", False),  # a Role reaches nothing outside its namespace
        ("GET /apis/resource.k8s.io/v1beta1/resourceslices?watch=true", True),
        ("DELETE /apis/resource.k8s.io/v1/resourceslices/a", True),
        ("DELETE /apis/resource.k8s.io/v1/resourceslices", False),
        ("GET /apis/resource.k8s.io/v1/namespaces/a/resourceclaims/b", True),
        ("GET /apis/resource.k8s.io/v1/namespaces/a/resourceclaims/b/status", False),
        ("PATCH /apis/resource.k8s.io/v1/namespaces/vendor/resourceclaims/b/status", True),
        ("GET /api/v1/namespaces/vendor/configmaps/mine", True),
        ("GET /api/v1/namespaces/other/configmaps/mine", False),
        ("GET /api/v1/namespaces/vendor/configmaps?watch=1", False),
        ("GET /api/v1/namespaces/vendor/configmaps?fieldSelector=metadata.name=mine", True),
        ("POST /api/v1/namespaces/vendor/configmaps", False),
        ("GET /api/v1/namespaces/vendor", False),
        ("GET /apis/resource.k8s.io/v1", True),
        ("GET /version", True),
    ],
)
def test_a_request_is_judged_as_rbac_does(request_line, allowed):
    permissions = Permissions.of(read_manifest(MANIFEST) + parse_manifest(ROLES), "vendor", "cards")
    method, target = request_line.split()
    access = Access.of(method, *target.partition("?")[::2])
    assert (access is None or permissions.allows(access)) == allowed


@pytest.mark.parametrize(
    ("kubernetes", "verb", "refused"),
    [("1.35", "get", False), ("1.36", "get", True), ("1.36", "associated-node:update", False)],
)
async def test_device_status_takes_a_verb_of_its_own_from_1_36(kubernetes, verb, refused):
    rules = [
        schema.PolicyRule(("update",), ("*",), ("resourceclaims/status",)),
        schema.PolicyRule((verb,), ("*",), ("resourceclaims/driver",), ("cards.io",)),
    ]
    permissions = Permissions("vendor/cards", tuple(("", rule) for rule in rules), ())
    context = SimpleNamespace(
        options=SimpleNamespace(workload=SimpleNamespace(permissions=permissions)),
        kubelet=SimpleNamespace(version=Release.parse(kubernetes)),
        drivers=["cards.io"],
        accesses=lambda: {Access("update", "resource.k8s.io", "resourceclaims/status", "a", "b")},
    )
    if refused:
        with pytest.raises(Fail, match="may not associated-node:update resourceclaims"):
            await manifests.rbac.body(context)
    else:
        assert "may make" in await manifests.rbac.body(context)
