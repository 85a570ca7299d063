"""A driver with devices to choose from, and the objects that ask for them."""

from dataclasses import dataclass

import nodeplug

DRIVER = "gpu.example.com"
OWN = f"device.attributes['{DRIVER}']"
V1 = "resource.k8s.io/v1"


class Gpus(nodeplug.Driver):
    name = DRIVER
    unprepare_optional = True

    @dataclass
    class Config:
        mode: str = "plain"

    def __init__(self, **dra):
        self.dra = dra
        self.prepared = set()

    def discover(self):
        for index, (root, memory) in enumerate([("a", 16), ("b", 40), ("a", 80), ("b", 80)]):
            yield nodeplug.Device(
                f"gpu-{index}",
                resource="gpu",
                attributes={"index": index, "root": root},
                capacity={"memory": f"{memory}Gi"},
                dra=self.dra,
            )

    def prepare(self, allocation):
        self.prepared |= {device.id for device in allocation.devices}
        mode = (allocation.config or allocation.class_config or self.Config()).mode
        return nodeplug.Edits(env={f"MODE_{device.id[-1]}": mode for device in allocation.devices})

    def unprepare(self, allocation):
        self.prepared -= {device.id for device in allocation.devices}


def thing(kind, name, spec, version=V1, **metadata):
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def wanting(*expressions, **more):
    selectors = [{"cel": {"expression": expression}} for expression in expressions]
    return {"deviceClassName": DRIVER, "selectors": selectors, **more}


def request(name="gpu", *expressions, **more):
    return {"name": name, "exactly": wanting(*expressions, **more)}


def claim(*requests, name="c", **more):
    return thing("ResourceClaim", name, {"devices": {"requests": list(requests), **more}})


def template(*requests, **more):
    return thing("ResourceClaimTemplate", "t", {"spec": claim(*requests, **more)["spec"]})


def pod_spec(*, claim=None, template=None, limits=None, **more):
    key = "resourceClaimName" if claim else "resourceClaimTemplateName"
    own = [{"name": "mine", key: claim or template}] if claim or template else []
    resources = {"claims": [{"name": "mine"}] if own else [], "limits": limits}
    main = {"name": "main", "image": "none", "resources": resources}
    return {"containers": [main], "resourceClaims": own, **more}


def pod(name="p", **spec):
    return thing("Pod", name, pod_spec(**spec), "v1")


def opaque(mode, *requests):
    entry = {"opaque": {"driver": DRIVER, "parameters": {"mode": mode}}}
    return {**entry, "requests": list(requests)} if requests else entry
