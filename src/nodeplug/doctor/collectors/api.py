"""Read from the API server: only GETs, a page at a time, and a refusal as a skipped source."""

from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

from nodeplug.doctor.collectors.host import Unavailable
from nodeplug.doctor.collectors.sources import Gathering
from nodeplug.doctor.redaction import clean
from nodeplug.kube.client import ApiClient
from nodeplug.kube.errors import ApiError
from nodeplug.kube.objects import Object

T = TypeVar("T")


def refusal(error: ApiError, access: str) -> str:
    """It ends as `facts.NEEDS_ACCESS` expects, and is short enough to keep that end."""
    need = "permission" if error.status in (401, 403) else "to be able"
    return f"{clean(error.cause)[:800]}. It needs {need} to {access}."


class ApiReader:
    def __init__(self, client: ApiClient, sources: Gathering) -> None:
        self.client = client
        self.sources = sources
        self.partial = False  # whether a list had to be confined to one namespace

    async def read(
        self, name: str, access: str, source: Awaitable[T], seconds: float | None = None
    ) -> T | None:
        async def explained() -> T:
            try:
                return await source
            except ApiError as error:
                raise Unavailable(refusal(error, access)) from None

        return await self.sources.read(name, explained(), seconds)

    async def each(
        self, version: str, plural: str, fields: str | None = None, *, at_least: str = ""
    ) -> AsyncIterator[Object]:
        """From all namespaces, or if that is forbidden from the namespace `at_least`."""
        try:
            async for obj in self._each(version, plural, fields, None):
                yield obj
        except ApiError as error:
            if error.status != 403 or not at_least:
                raise
            self.partial = True
            async for obj in self._each(version, plural, fields, at_least):
                yield obj
            self.sources.skip(
                "other-namespaces", f"It needs permission to list {plural} beyond {at_least}."
            )

    async def _each(
        self, version: str, plural: str, fields: str | None, namespace: str | None
    ) -> AsyncIterator[Object]:
        seen = 0
        async for page in self.client.collection(version, plural, namespace).pages(fields=fields):
            for obj in page.items:
                yield obj
            seen += len(page.items)
            self.sources.advance(plural, f"{seen:,}")
        self.sources.finish(plural)
