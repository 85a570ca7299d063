"""Two ways of waiting that asyncio lacks."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")


class Broadcast:
    """News for any number of tasks. One that takes `next` before it looks misses no change."""

    def __init__(self) -> None:
        self.next = asyncio.Event()

    def notify(self) -> None:
        self.next.set()
        self.next = asyncio.Event()


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Let all finish before the first failure is raised. A TaskGroup would cancel the others."""
    if len(calls := list(calls)) == 1:
        return [await calls[0]]
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
