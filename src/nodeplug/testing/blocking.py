"""The harness without `await`: it runs on a thread of its own, and each call waits for it."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from nodeplug.errors import NodeplugError
from nodeplug.harness import Harness, ServedDriver, SpawnedCommand
from nodeplug.kubelet.apiserver import ApiServer
from nodeplug.kubelet.runtime.cri import CriRuntime
from nodeplug.kubelet.runtime.nri import NriRuntime

P = ParamSpec("P")
T = TypeVar("T")


class _LoopThread:
    """It runs only while its harness does: grpc misbehaves on two running loops at once."""

    def __init__(self) -> None:
        self._ready = threading.Event()
        self._thread = threading.Thread(target=self._main, name="nodeplug-kubelet", daemon=True)
        self._thread.start()
        self._ready.wait()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        __tracebackhide__ = True
        if self.is_current or not self._thread.is_alive():
            work.close()
            raise RuntimeError(
                "the kubelet cannot be waited for from its own thread, or once closed"
            )
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            error = future.exception()
        finally:
            future.cancel()  # the test was interrupted
        if isinstance(error, NodeplugError):
            raise error.with_traceback(None)  # its text says it all, and our frames say nothing
        return future.result()

    def call(self, function: Callable[[], T]) -> T:
        """Run plain code between the loop's steps, so that it sees nothing half changed."""

        async def work() -> T:
            return function()

        return function() if self.is_current or not self._thread.is_alive() else self.run(work())

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _main(self) -> None:
        async def idle() -> None:
            self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
            self._ready.set()
            await self._closing.wait()

        asyncio.run(idle())


class Blocking:
    """Stands for an object on the kubelet's thread. Its coroutine methods block instead."""

    def __init__(self, target: object, thread: _LoopThread) -> None:
        vars(self).update(_target=target, _thread=thread)

    def __getattr__(self, name: str) -> Any:
        thread: _LoopThread = self._thread
        value = thread.call(lambda: getattr(self._target, name))
        if not inspect.ismethod(value):
            return self._wrap(value)

        def method(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if inspect.iscoroutinefunction(value):
                return self._wrap(thread.run(value(*arguments, **keywords)))
            return thread.call(lambda: value(*arguments, **keywords))

        return method

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def _wrap(self, value: object) -> Any:
        owned = (ServedDriver, SpawnedCommand, ApiServer, NriRuntime, CriRuntime)
        return Blocking(value, self._thread) if isinstance(value, owned) else value


def _typed(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking, P], T]:
    """Spells a method out, so that editors and type checkers know its signature."""

    def blocking(self: Blocking, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        __tracebackhide__ = True
        result: T = self.__getattr__(method.__name__)(*arguments, **keywords)
        return result

    blocking.__doc__ = method.__doc__
    return blocking


class BlockingHarness(Blocking):
    """A `Harness` for code without an event loop. Use it with `with`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        vars(self).update(_target=Harness(*arguments, **options))

    def __enter__(self) -> Self:
        vars(self).update(_thread=_LoopThread())
        try:
            self._thread.run(self._target.__aenter__())
        except BaseException:
            self._thread.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._thread.run(self._target.__aexit__(*exception))
        finally:
            self._thread.close()

    @property
    def plugins(self) -> list[Any]:
        return [self._wrap(plugin) for plugin in self._target.plugins]

    apply = _typed(Harness.apply)
    create_claim = _typed(Harness.create_claim)
    create_pod = _typed(Harness.create_pod)
    run_pod = _typed(Harness.run_pod)
    wait_for_pod = _typed(Harness.wait_for_pod)
    retry_pod = _typed(Harness.retry_pod)
    delete_pod = _typed(Harness.delete_pod)
    finish_pod = _typed(Harness.finish_pod)
    wait_for_resource = _typed(Harness.wait_for_resource)
    wait_for_driver = _typed(Harness.wait_for_driver)
    wait_for_event = _typed(Harness.wait_for_event)
