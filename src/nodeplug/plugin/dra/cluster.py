"""What a driver asks of the API server."""

import asyncio

from nodeplug._lib.kube.client import ApiClient, Collection, resource_version
from nodeplug._lib.kube.conversion import GROUP
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.releases import server_minor
from nodeplug.errors import ConfigError


class Cluster:
    """Remembers the server's versions, until `forget` or a sign that they have changed."""

    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._discovering = asyncio.Lock()
        self._version: str | None = None
        self._minor: int | None = None

    def forget(self) -> None:
        self._version = self._minor = None

    async def minor(self) -> int:
        """The minor version whose limits the API server applies."""
        if self._minor is None:
            self._minor = server_minor(await self._client.json("/version"))
        return self._minor

    async def slices(self) -> Collection:
        return await self._collection("resourceslices")

    async def node(self, name: str) -> Object:
        try:
            return await self._client.collection("v1", "nodes").get(name)
        except ApiError as error:
            if error.status != 404:
                raise
            raise ConfigError(
                f"the cluster has no node {name!r}",
                "set --node-name or NODE_NAME to the name under which this kubelet registers",
            ) from None

    async def claim(self, namespace: str, name: str) -> Object | None:
        """None only if the API server says that there is no such claim."""
        try:
            return await (await self._collection("resourceclaims", namespace)).get(name)
        except ApiError as error:
            if error.status != 404:
                raise
            if error.reason == "NotFound" and f'"{name}"' in error.message:
                return None
            self.forget()  # it is the API version that is gone, as after an upgrade
            raise ApiError(503, error.message, request=f"GET claim {namespace}/{name}") from None

    async def claims(self, namespace: str) -> Collection:
        return await self._collection("resourceclaims", namespace)

    async def _collection(self, plural: str, namespace: str | None = None) -> Collection:
        async with self._discovering:
            version = self._version = self._version or await resource_version(self._client)
        return self._client.collection(f"{GROUP}/{version}", plural, namespace)
