"""Read from the API server: only GETs, a page at a time, and a refusal as a skipped source."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from nodeplug.doctor.collectors.host import Unavailable
from nodeplug.doctor.collectors.sources import Gathering
from nodeplug.doctor.redaction import clean
from nodeplug.kube.client import ApiClient
from nodeplug.kube.errors import ApiError
from nodeplug.kube.objects import Object, at

T = TypeVar("T")

_MOST_NAMED = 20


def refusal(error: ApiError, access: str) -> str:
    """It ends as `facts.NEEDS_ACCESS` expects, and is short enough to keep that end."""
    need = "permission" if error.status in (401, 403) else "to be able"
    return f"{clean(error.cause)[:800]}. It needs {need} to {access}."


class ApiReader:
    def __init__(
        self, client: ApiClient, sources: Gathering, unreadable: dict[str, list[str]]
    ) -> None:
        self._unreadable = unreadable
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
        self,
        version: str,
        plural: str,
        reduce: Callable[[Object], T],
        fields: str | None = None,
        *,
        at_least: str = "",
    ) -> AsyncIterator[T]:
        """What `reduce` makes of each object. One on which it fails is named, and left out."""
        async for obj in self._permitted(version, plural, fields, at_least):
            try:
                reduced = reduce(obj)
            except Exception as error:  # its text could quote the object
                self._leave_out(plural, obj, type(error).__name__)
            else:
                yield reduced

    def _leave_out(self, plural: str, obj: Object, why: str) -> None:
        parts = at(obj, "metadata", "namespace"), at(obj, "metadata", "name")
        name = "/".join(part for part in parts if isinstance(part, str)) or "without a name"
        (names := self._unreadable.setdefault(plural, [])).append(name)
        which = f"{name} makes" if len(names) <= _MOST_NAMED else "more make"
        self.sources.skip("object", f"Of the {plural}, {which} no sense ({why}).")

    async def _permitted(
        self, version: str, plural: str, fields: str | None, at_least: str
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
            page.items.clear()  # before the next is read
            self.sources.advance(plural, f"{seen:,}")
        self.sources.finish(plural)
