"""Kubernetes' device metadata: for each request, a file that tells a container what it got."""

import contextlib
import os
from pathlib import Path

import msgspec

from nodeplug.host import files
from nodeplug.kube.objects import Object
from nodeplug.model.devices import Mount
from nodeplug.model.errors import PrepareError
from nodeplug.model.names import is_dns_label
from nodeplug.plugin.dra.claims.records import Grant, Record, StoredRequest
from nodeplug.plugin.dra.slices.entries import attributes_of

_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"
_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"
# A reader takes the first that it knows. KubeVirt 1.8 and 1.9 know only the alpha.
_VERSIONS = ("metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1")


class MetadataFiles:
    """`directory` must have the same path on the host, where the runtime looks for it."""

    def __init__(self, directory: Path, driver: str) -> None:
        self._directory = directory
        self._driver = driver

    def mount(self, record: Record, request: StoredRequest) -> Mount:
        name = _pod_claim_name(record)
        if name and not is_dns_label(name):  # a tenant can write it, and it goes into a path
            raise PrepareError(f"the annotation {_POD_CLAIM_NAME} is no DNS label", "remove it")
        claim = f"resourceclaimtemplates/{name}" if name else f"resourceclaims/{record.name}"
        target = f"{_IN_CONTAINER}/{claim}/{request.name}/{self._driver}-metadata.json"
        return Mount(str(self._path(record, request)), target, read_only=True)

    def write(self, record: Record) -> None:
        """Make the files match the record."""
        for request in (request for request in record.requests if request.metadata_generation):
            path, data = self._path(record, request), self._content(record, request)
            try:
                # In place, because a container's mount would keep a file that was replaced.
                with path.open("r+b") as file:
                    if (old := file.read()).rstrip(b" ") != data:
                        file.seek(0)
                        file.write(data.ljust(len(old)))
            except FileNotFoundError:
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(path, data, durable=False)
            path.chmod(0o644)  # for any user of the pod, whatever our umask

    def discard(self, uid: str) -> None:
        with contextlib.suppress(OSError):  # what stays must not keep a pod from ending
            for name in os.listdir(self._directory / uid):
                files.remove(self._directory / uid / name)
            (self._directory / uid).rmdir()

    def _path(self, record: Record, request: StoredRequest) -> Path:
        return self._directory / record.uid / f"{request.name}.json"

    def _content(self, record: Record, request: StoredRequest) -> bytes:
        claim = {"name": record.name, "namespace": record.namespace, "uid": record.uid}
        body: Object = {
            "kind": "DeviceMetadata",
            "metadata": {**claim, "generation": request.metadata_generation},
        }
        if name := _pod_claim_name(record):
            body["podClaimName"] = name
        devices = [self._device(grant) for grant in request.grants]
        body["requests"] = [{"name": request.grants[0].result["request"], "devices": devices}]
        return b"".join(msgspec.json.encode({"apiVersion": v, **body}) + b"\n" for v in _VERSIONS)

    def _device(self, grant: Grant) -> Object:
        network = grant.status.get("networkData")
        return {
            "driver": self._driver,
            "pool": grant.result["pool"],
            "name": grant.name,
            "attributes": attributes_of(grant.device.restore(), self._driver),
            **({"networkData": network} if network else {}),
        }


def _pod_claim_name(record: Record) -> str:
    """How the pod names a claim that was made from a template."""
    return record.facts.metadata.annotations.name
