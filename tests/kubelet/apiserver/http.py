"""A plain HTTP client for either API server."""

import contextlib
import json
import ssl

import httpx2
import msgspec

from nodeplug._lib.kube.conversion import from_v1
from tests.kubelet.apiserver.objects import DRIVER, claim


class Http(httpx2.AsyncClient):
    def __init__(self, api):
        super().__init__(
            base_url=api.url,
            verify=ssl.create_default_context(cadata=api.ca_pem),
            headers={"Authorization": f"Bearer {api.token}"},
            timeout=60,
            trust_env=False,
        )
        self.version = next(iter(api.dra_versions), "v1")
        self.slices = f"/apis/resource.k8s.io/{self.version}/resourceslices"
        self.claims = f"/apis/resource.k8s.io/{self.version}/namespaces/default/resourceclaims"

    def path(self, item):
        collection = self.slices if item["kind"] == "ResourceSlice" else self.claims
        return f"{collection}/{item['metadata']['name']}"

    async def post(self, item, **params):
        collection = self.slices if item["kind"] == "ResourceSlice" else self.claims
        return await super().post(collection, json=from_v1(item, self.version), params=params)

    async def create(self, item):
        reply = await self.post(item)
        assert reply.status_code == 201, reply.text
        return reply.json()

    async def post_parameters(self, parameters, name="a", driver=DRIVER):
        """A claim whose opaque parameters are these very bytes."""
        config = [{"opaque": {"driver": driver, "parameters": msgspec.Raw(parameters)}}]
        body = msgspec.json.encode(from_v1(claim({"name": name}, config=config), self.version))
        return await self.request("POST", self.claims, content=body)

    async def protobuf(self, method, path, body=None):
        headers = dict.fromkeys(("Accept", "Content-Type"), "application/vnd.kubernetes.protobuf")
        return await self.request(method, path, content=body, headers=headers)

    async def put(self, item, subresource=""):
        return await super().put(self.path(item) + subresource, json=item)

    async def patch(self, item, media_type, patch, subresource="", **params):
        headers = {"Content-Type": f"application/{media_type}"}
        path = self.path(item) + subresource
        return await super().patch(path, content=json.dumps(patch), headers=headers, params=params)

    async def delete(self, item, **options):
        return await self.request("DELETE", self.path(item), json=options)

    async def names(self, **params):
        reply = await self.get(self.slices, params=params)
        return [item["metadata"]["name"] for item in reply.json()["items"]]

    async def revision(self):
        return (await self.get(self.slices)).json()["metadata"]["resourceVersion"]

    @contextlib.asynccontextmanager
    async def watch(self, **params):
        """Gives a function that returns the next event's type and object, or None at the end."""
        async with self.stream("GET", self.slices, params={"watch": "true", **params}) as reply:
            assert reply.status_code == 200, await reply.aread()
            async with contextlib.aclosing(reply.aiter_lines()) as lines:

                async def next_event():
                    line = await anext(lines, None)
                    return line and tuple(map(json.loads(line).get, ("type", "object")))

                yield next_event
