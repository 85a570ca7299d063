"""Rewriting a claim's CDI spec when its device has other nodes now."""

import asyncio
import logging
from typing import NoReturn

from nodeplug.model.errors import NodeplugError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.jobs import Claims

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


async def follow_redirects(context: Context, claims: Claims) -> NoReturn:
    allocations, changed = context.allocations, asyncio.Event()
    allocations.on_spec_updates = changed.set
    written: dict[str, object] = {}
    failed: set[str] = set()
    while True:
        changed.clear()
        wanted = allocations.spec_updates
        for uid in [u for u in {*written, *wanted} if written.get(u) != wanted.get(u)]:
            try:
                if claims.when_idle(uid, changed.set):
                    written[uid] = object()  # its job may write updates that do not last
                    continue
                if uid in allocations.claims:
                    await claims.restore(uid, context.dra_deadline())
            except NodeplugError as error:
                if uid not in failed:
                    log.error("claim %s may still get its device's old node: %s", uid, error)
                failed.add(uid)
            else:
                failed.discard(uid)
                written[uid] = wanted.get(uid)
        written = {uid: each for uid, each in written.items() if each}
        failed &= {*written, *wanted}
        await context.clock.wait(changed, _RETRY_SECONDS if failed else None)
