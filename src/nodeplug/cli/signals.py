"""Running a command's coroutine until it is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_until_signal(
    work: Coroutine[Any, Any, T], *, on_hangup: Callable[[], object] | None = None
) -> T | None:
    """SIGTERM or SIGINT cancels `work`, once, and gives None after its clean-up.

    SIGHUP does the same unless there is `on_hangup`.
    """

    async def main() -> T | None:
        task = asyncio.ensure_future(work)
        stopping = False

        def stop() -> None:
            nonlocal stopping
            if not stopping:  # a second cancellation would cut the clean-up short
                stopping = True
                task.cancel()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, stop)
        loop.add_signal_handler(signal.SIGINT, stop)
        loop.add_signal_handler(signal.SIGHUP, on_hangup or stop)
        try:
            return await task
        except asyncio.CancelledError:
            if stopping:
                return None
            raise

    return asyncio.run(main())
