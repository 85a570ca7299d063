"""The claims of the breakable DRA driver."""

import asyncio
import json
import os

from nodeplug.kube.errors import ApiError
from nodeplug.wire.messages import dra_pb2 as pb
from tests.check.broken import DRIVER
from tests.check.broken.common import CDI, FAULT, ROOT
from tests.check.broken.dra_slices import NAMES, NODE

STATE = ROOT / "plugins" / DRIVER


class Refusal(Exception):
    pass


class Claims:
    def __init__(self, client, version):
        self.client, self.group = client, f"resource.k8s.io/{version}"
        self.busy = False
        self.unprepared = set()
        for record in STATE.glob("*.json"):
            if FAULT == "trusts-its-state":
                json.loads(record.read_text())
            if FAULT == "forgets-claims":
                spec_path(record.stem).unlink(missing_ok=True)

    async def prepare(self, request):
        response = pb.NodePrepareResourcesResponse()
        for claim in request.claims[:1] if FAULT == "answers-first-claim" else request.claims:
            try:
                response.claims[claim.uid].devices.extend(await self.prepare_one(claim))
            except (Refusal, ApiError) as error:
                response.claims[claim.uid].error = str(error)
        return response

    async def unprepare(self, request):
        response = pb.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            try:
                await self.unprepare_one(claim)
                response.claims[claim.uid].error = ""
            except (Refusal, ApiError) as error:
                response.claims[claim.uid].error = str(error)
        return response

    async def fetch(self, claim):
        claims = self.client.collection(self.group, "resourceclaims", claim.namespace)
        return await claims.get(claim.name)

    async def allocation(self, claim):
        try:
            body = await self.fetch(claim)
        except ApiError:
            if FAULT != "guesses-device":
                raise
            return [{"request": "main", "driver": DRIVER, "pool": NODE, "device": NAMES[0]}]
        if body["metadata"]["uid"] != claim.uid and FAULT != "ignores-uid":
            raise Refusal("the claim was replaced")
        allocated = body["status"]["allocation"]["devices"]
        ours = [c["opaque"] for c in allocated.get("config", ()) if c["opaque"]["driver"] == DRIVER]
        kinds = [opaque["parameters"].get("kind") for opaque in ours]
        if FAULT == "needs-configuration" and "FooConfig" not in kinds:
            raise Refusal("no FooConfig")
        if FAULT == "crashes-on-configuration" and set(kinds) - {"FooConfig"}:
            print("panic: interface conversion")
            os._exit(2)
        if FAULT == "takes-all-results" and any(
            r["device"] not in NAMES for r in allocated["results"]
        ):
            raise Refusal("unknown device")
        return [result for result in allocated["results"] if result["driver"] == DRIVER]

    async def prepare_one(self, claim):
        if FAULT == "refuses-prepare" or (FAULT == "refuses-when-busy" and self.busy):
            raise Refusal("device or resource busy")
        self.busy = True
        try:
            await asyncio.sleep(0.2 if FAULT == "refuses-when-busy" else 0)
            results = await self.allocation(claim)
        finally:
            self.busy = False
        record = STATE / f"{claim.uid}.json"
        if record.exists() and FAULT == "refuses-repeat":
            raise Refusal("already prepared")
        if FAULT != "no-cdi-spec" and not (record.exists() and FAULT == "answers-from-checkpoint"):
            write_spec(claim.uid, [result["device"] for result in results])
        record.write_text(json.dumps(results))
        return [
            pb.Device(
                request_names=[claim.name if FAULT == "wrong-request-name" else result["request"]],
                pool_name=DRIVER if FAULT == "wrong-pool" else result["pool"],
                device_name=result["device"],
                cdi_device_ids=[f"{DRIVER}/foo={claim.uid}-{result['device']}"],
            )
            for result in results
        ]

    async def unprepare_one(self, claim):
        record = STATE / f"{claim.uid}.json"
        if FAULT == "refuses-unprepare":
            raise Refusal("device or resource busy")
        if FAULT == "unprepares-once" and claim.uid in self.unprepared:
            raise Refusal("no such file or directory")
        if (
            FAULT == "knows-every-claim"
            and not record.exists()
            and claim.uid not in self.unprepared
        ):
            raise Refusal("unknown claim")
        if FAULT == "fetches-to-unprepare" and record.exists():
            await self.fetch(claim)
        if FAULT != "leaves-spec":
            spec_path(claim.uid).unlink(missing_ok=True)
        record.unlink(missing_ok=True)
        self.unprepared.add(claim.uid)


def spec_path(uid):
    return CDI / f"{DRIVER}-{uid}.json"


def write_spec(uid, names):
    host_path = "/dev/zero"
    if FAULT == "symlink-in-spec":
        host_path = STATE / "by-id"
        host_path.unlink(missing_ok=True)
        host_path.symlink_to("/dev/zero")
    devices = [
        {
            "name": f"{uid}-{name}",
            "containerEdits": {
                "deviceNodes": [{"path": f"/dev/{name}", "hostPath": str(host_path)}]
            },
        }
        for name in names
    ]
    version = "1.1.0" if FAULT == "newest-cdi-version" else "0.5.0"
    CDI.mkdir(exist_ok=True)
    spec = {"cdiVersion": version, "kind": f"{DRIVER}/foo", "devices": devices}
    (written := spec_path(uid).with_suffix(".tmp")).write_text(json.dumps(spec))
    written.rename(spec_path(uid))
