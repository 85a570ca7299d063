"""The DRA node service. Each claim of a call gets an answer of its own."""

import asyncio
import contextlib
from collections.abc import Awaitable
from dataclasses import replace
from typing import TypeVar

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.messages import dra_pb2 as dra
from nodeplug._lib.wire.server import Route, unary
from nodeplug._names import is_dns_label, is_dns_subdomain
from nodeplug._text import encodable
from nodeplug.errors import NodeplugError, PrepareError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.janitor import Janitor, still_runs
from nodeplug.plugin.dra.claims.operations import Claims, log_failure
from nodeplug.plugin.dra.claims.records import Record, check_uid
from nodeplug.plugin.dra.claims.status_writer import StatusWriter
from nodeplug.plugin.dra.claims.transitions import Held, trimmed
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.observe.metrics import CLAIM_CALLS

T = TypeVar("T")

_MAX_ERROR_LENGTH = 2000
_CATCH_UP_SECONDS = 3  # in which we learn that some other holder has ended
_FEW = 8  # of a counter set's holders are asked about


class RecordService:
    """What can be answered from the records alone, with no API server.

    refused: claims without a record, which the kubelet must unprepare all the same.
    """

    def __init__(self, context: Context, claims: Claims) -> None:
        self._context = context
        self._claims = claims
        self.refused: set[str] = set()

    def routes(self) -> list[Route]:
        return [
            *(unary(method, self._prepare_all) for method in methods.PREPARE.values()),
            *(unary(method, self._unprepare_all) for method in methods.UNPREPARE.values()),
        ]

    async def _prepare_all(
        self, request: dra.NodePrepareResourcesRequest
    ) -> dra.NodePrepareResourcesResponse:
        response, deadline = dra.NodePrepareResourcesResponse(), self._context.dra_deadline()

        async def answer(claim: dra.Claim) -> None:
            record, error = await self._outcome("prepare", claim, self._prepare(claim, deadline))
            devices = _devices(record) if record else []
            response.claims[claim.uid].CopyFrom(
                dra.NodePrepareResourceResponse(devices=devices, error=error)
            )

        await asyncio.gather(*map(answer, request.claims))
        return response

    async def _unprepare_all(
        self, request: dra.NodeUnprepareResourcesRequest
    ) -> dra.NodeUnprepareResourcesResponse:
        response, deadline = dra.NodeUnprepareResourcesResponse(), self._context.dra_deadline()

        async def answer(claim: dra.Claim) -> None:
            self.refused.discard(claim.uid)
            work = self._unprepare(claim, deadline)
            response.claims[claim.uid].error = (await self._outcome("unprepare", claim, work))[1]

        await asyncio.gather(*map(answer, request.claims))
        return response

    async def _outcome(
        self, call: str, claim: dra.Claim, work: Awaitable[T]
    ) -> tuple[T | None, str]:
        try:
            result = await work
        except Exception as error:
            log_failure(call, f"{claim.namespace}/{claim.name}", error)
            text = f"{call} failed unexpectedly with {type(error).__name__}; see the driver's log"
            if isinstance(error, NodeplugError):
                text = str(error) or type(error).__name__  # an empty error would mean success
        else:
            self._context.metrics.add(CLAIM_CALLS, call, "ok")
            return result, ""
        self._context.metrics.add(CLAIM_CALLS, call, "error")
        return None, encodable(text)[:_MAX_ERROR_LENGTH]

    async def _unprepare(self, claim: dra.Claim, deadline: float) -> None:
        """The kubelet unprepares a force-deleted pod's claim while its containers still run."""
        check_uid(claim.uid)
        context, pauses = self._context, Backoff(0.05, 1, jitter=False)
        for trace in context.allocations.unrecorded:
            if trace.is_of(claim.uid, claim.namespace, claim.name):
                known = replace(trace, uid=claim.uid, namespace=claim.namespace, name=claim.name)
                await self._claims.adopt(known, None, deadline)
        with contextlib.suppress(OSError):  # its operation reports that
            record = context.allocations.claims.read(claim.uid)
            while record and await still_runs(context, record):
                if context.clock.now() + (pause := pauses.pause()) >= deadline:
                    raise PrepareError("a container of its pod still runs", "wait until it ends")
                await context.clock.sleep(pause)
        await self._claims.unprepare(claim.uid, deadline)

    async def _prepare(self, claim: dra.Claim, deadline: float) -> Record:
        if record := await self._claims.restore(claim.uid, deadline):
            return record
        self.refused.add(claim.uid)
        raise PrepareError(
            f"{self._context.driver.name} no longer offers devices through DRA on this node",
            "delete the pod, and ask for the device as a resource",
        )


class Service(RecordService):
    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        claims: Claims,
        janitor: Janitor,
        statuses: StatusWriter,
    ) -> None:
        super().__init__(context, claims)
        self._clock = context.clock
        self._cluster = cluster
        self._janitor = janitor
        self._statuses = statuses

    async def _prepare(self, claim: dra.Claim, deadline: float) -> Record:
        """Passing faults are retried here, because the kubelet's own retry takes over a minute."""
        check_uid(claim.uid)
        if not (is_dns_label(claim.namespace) and is_dns_subdomain(claim.name)):
            raise PrepareError(
                "that cannot be a claim's namespace and name", "send the claim's own"
            )
        backoff, soon = Backoff(first=0.1, last=2), self._clock.now() + _CATCH_UP_SECONDS
        while True:
            fault: NodeplugError
            try:
                return await self._attempt(claim, deadline)
            except ApiError as error:
                if not error.passing:
                    raise
                if record := await self._claims.restore(claim.uid, deadline):
                    return record
                fault, pause = error, backoff.pause(error.retry_after)
            except Held as held:
                leaving = [await self._is_leaving(uid, deadline) for uid in held.claims[:_FEW]]
                if not (any(leaving) if leaving else self._clock.now() < soon):
                    raise
                fault, pause = held, backoff.pause()
            if self._clock.now() + pause >= deadline:
                raise fault
            await self._clock.sleep(pause)

    async def _attempt(self, reference: dra.Claim, deadline: float) -> Record:
        await self._janitor.adopt_all(deadline)
        try:
            async with self._clock.timeout(deadline - self._clock.now()):
                claim = await self._cluster.claim(reference.namespace, reference.name)
        except TimeoutError:
            raise ApiError(
                0, "the API server did not answer in time", request="GET claim"
            ) from None
        if claim is None:
            raise PrepareError("the claim was not found", "create it again, and then its pod")
        claim = trimmed(claim, self._context.driver.name)
        record = await self._claims.prepare(claim, reference.uid, deadline)
        await self._statuses.write(record, deadline)
        return record

    async def _is_leaving(self, uid: str, deadline: float) -> bool:
        try:
            return await self._janitor.is_leaving(uid, deadline)
        except ApiError as error:
            return error.passing


def _devices(record: Record) -> list[dra.Device]:
    return [
        dra.Device(
            request_names=[request.name],
            pool_name=grant.result["pool"],
            device_name=grant.name,
            cdi_device_ids=grant.cdi_devices,
            share_id=grant.result.get("shareID"),
        )
        for request in record.requests
        for grant in request.grants
    ]
