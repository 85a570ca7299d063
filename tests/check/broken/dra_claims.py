"""The claims of the breakable DRA driver."""

import asyncio
import contextlib
import json
import os

from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.wire.messages import dra_pb2 as pb
from tests.check.broken import DRIVER
from tests.check.broken.common import CDI, FAULT, HOST_NODES, ROOT, UNPLUGGED, write_spec
from tests.check.broken.dra_slices import NAMES, NODE

STATE = ROOT / "plugins" / DRIVER
KIND = f"{DRIVER}/f" if FAULT == "one-letter-kind" else f"{DRIVER}/foo"


class Refusal(Exception):
    pass


class Claims:
    def __init__(self, client, version):
        self.client, self.group = client, f"resource.k8s.io/{version}"
        self.busy = self.configured = False
        self.unprepared = set()
        self.cores = {}
        self.undiscovered = FAULT == "registers-before-discovery" and any(STATE.glob("*.json"))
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
            except (Refusal, ApiError, OSError) as error:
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
        if FAULT == "one-pod-only" and len(body["status"]["reservedFor"]) > 1:
            raise Refusal("the claim is reserved for several pods")
        if FAULT == "matches-whole-request":
            requests = {result["request"] for result in allocated["results"]}
            ours = [c["opaque"] for c in allocated["config"] if requests & set(c["requests"])]
        self.configured = bool(ours)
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
        self.require_free(claim, results)
        remembered = record.exists() and FAULT in ("answers-from-checkpoint", "records-first")
        if FAULT == "records-first":
            record.write_text(json.dumps(results))
        if FAULT != "no-cdi-spec" and not remembered:
            self.write_spec(claim, [result["device"] for result in results])
        record.write_text(json.dumps(results))
        return [
            pb.Device(
                request_names=[request_name(claim, result)],
                pool_name=DRIVER if FAULT == "wrong-pool" else result["pool"],
                device_name=result["device"],
                cdi_device_ids=[f"{KIND}={claim.uid}-{result['device']}"],
            )
            for result in results
        ]

    def require_free(self, claim, results):
        if self.undiscovered:
            raise Refusal("no such device")
        shares = FAULT in ("trusts-the-scheduler", "resets-for-others")
        for result in results:
            taken = set(holders(result["device"])) - {claim.uid}
            if taken and not (shares or result.get("adminAccess")):
                raise Refusal(f"{result['device']} is prepared for another claim")

    def write_spec(self, claim, names):
        env = [f"FOO_CONFIGURED={self.configured}"]
        if FAULT == "changes-core" or (FAULT == "forgets-cores" and claim.uid not in self.cores):
            self.cores[claim.uid] = min(set(range(99)) - set(self.cores.values()))
        if claim.uid in self.cores:
            env.append(f"CORE={self.cores[claim.uid]}")
        nodes = {name: [name] for name in names}
        wrong = {
            "gives-first-only": names[:1],
            "gives-whole-claim": names,
            "gives-the-same": NAMES[:1],
        }
        if FAULT in wrong:
            nodes = dict.fromkeys(names, wrong[FAULT])
        devices = {
            f"{claim.uid}-{name}": {"deviceNodes": list(map(node, given)), "env": env}
            for name, given in nodes.items()
        }
        version = "1.1.0" if FAULT == "newest-cdi-version" else "0.5.0"
        if FAULT == "oldest-cdi-version":  # which will do for a UID that begins with a letter
            version, devices = "0.3.0", {name: {"env": env} for name in devices}
        write_spec(spec_path(stem(claim)).stem, KIND, devices, version)

    async def unprepare_one(self, claim):
        record = STATE / f"{claim.uid}.json"
        if FAULT == "needs-device-to-unprepare" and UNPLUGGED.exists():
            raise Refusal("no such device")
        if FAULT == "resets-for-others" and record.exists():
            for result in json.loads(record.read_text()):
                for uid in holders(result["device"]):
                    spec_path(uid).unlink(missing_ok=True)
        self.cores.pop(claim.uid, None)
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
        if FAULT != "leaves-spec" and record.exists():
            spec_path(stem(claim)).unlink(missing_ok=True)
        record.unlink(missing_ok=True)
        self.unprepared.add(claim.uid)


def stem(claim):
    stems = {"files-by-name": claim.name, "files-by-short-name": claim.name[:40]}
    return "all" if FAULT == "one-spec-file" else stems.get(FAULT, claim.uid)


def spec_path(stem):
    return CDI / f"{DRIVER}-{stem}.json"


def holders(device):
    """The UIDs of the claims that have it."""
    for record in STATE.glob("*.json"):
        with contextlib.suppress(ValueError):
            for result in json.loads(record.read_text()):
                watches = result.get("adminAccess") and FAULT != "counts-admins"
                if result["device"] == device and not watches:
                    yield record.stem


def node(name):
    host_path = dict(zip(NAMES, HOST_NODES, strict=True))[name]
    if FAULT == "symlink-in-spec":
        host_path = STATE / "by-id"
        host_path.unlink(missing_ok=True)
        host_path.symlink_to("/dev/zero")
    return {"path": f"/dev/{name}", "hostPath": str(host_path)}


def request_name(claim, result):
    if FAULT == "wrong-request-name":
        return claim.name
    return result["request"] if FAULT == "keeps-subrequest" else result["request"].split("/")[0]
