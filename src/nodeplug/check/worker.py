"""The process that holds the kubelet and runs the checks.

It is a process of its own because a namespace cannot be left, and must be entered before any
thread starts. It ends everything that it started when its standard input closes, which also
happens if the supervisor is killed.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys

from nodeplug.check import isolation
from nodeplug.check.messages import NoNamespace, Outcome, Progress, WorkOrder
from nodeplug.check.site import Site, remove_tree
from nodeplug.host.process import kill_family
from nodeplug.model.errors import NodeplugError


def main() -> None:
    job: WorkOrder = pickle.load(sys.stdin.buffer)
    isolation.adopt_orphans()
    try:
        _send(_work(job))
    except asyncio.CancelledError:
        pass
    finally:
        kill_family(os.getpid())
        remove_tree(job.scratch)
    os._exit(0)  # grpc can take long to shut down, and nothing is left to save


def _work(job: WorkOrder) -> Outcome:
    site = Site(job.scratch)
    if job.isolate:
        try:
            site.isolate(job.options.hardware, job.real_roots)
        except OSError as error:
            return NoNamespace(error.strerror or str(error))
    try:
        return asyncio.run(_run(job, site))
    except NodeplugError as error:
        return NodeplugError(error.cause, error.fix)


async def _run(job: WorkOrder, site: Site) -> Outcome:
    from nodeplug.check.runner import run_checks  # imports grpc, which may start threads

    loop = asyncio.get_running_loop()
    task = asyncio.create_task(run_checks(job.options, site, _send, owns_process=True))

    def abandon() -> None:
        loop.remove_reader(sys.stdin)
        task.cancel()

    loop.add_reader(sys.stdin, abandon)
    loop.add_signal_handler(signal.SIGTERM, abandon)
    return await task


def _send(message: Progress | Outcome) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(pickle.dumps(message))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
