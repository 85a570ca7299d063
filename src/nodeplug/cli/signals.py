"""Running a command's coroutine until it is told to stop."""

import asyncio
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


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

    _give_forks_their_own_signals()
    return asyncio.run(main())


@contextlib.contextmanager
def while_loading() -> Iterator[None]:
    """SIGTERM exits at once, as there is nothing to clean up yet, and SIGHUP has nothing to do.

    A driver's imports can take long, and a container's first process ignores an unhandled SIGTERM.
    """
    on_term = signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    on_hangup = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, on_term)
        signal.signal(signal.SIGHUP, on_hangup)


@functools.cache
def _give_forks_their_own_signals() -> None:
    """A hook's `multiprocessing` worker would otherwise ignore SIGTERM, and pass it on to us."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        for number in _HANDLED:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
