import asyncio
import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest

from nodeplug._lib.host.process import Child, Output

# Its child leaves the session. Both hold the standard output, which so closes only when both end.
ESCAPING = """
import os, time
if not os.fork():
    os.setsid()
    print("left", flush=True)
time.sleep(100)
"""


def closes(pipe, seconds):
    return bool(select.select([pipe], [], [], seconds)[0]) and not pipe.read()


def test_kill_ends_a_descendant_that_left_the_session():
    child = Child([sys.executable, "-c", ESCAPING], stdout=subprocess.PIPE)
    with child.stdout as pipe:
        assert pipe.readline() == b"left\n"
        child.kill()
        assert closes(pipe, 30)
    child.kill()
    assert (child.returncode, child.gone) == (-signal.SIGKILL, True)


def test_a_child_and_its_descendants_end_when_their_parent_is_killed():
    parent = f"""
import sys
from nodeplug._lib.host.process import Child
child = Child([sys.executable, "-c", {ESCAPING!r}])
print("guarded", file=sys.stderr, flush=True)
input()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", parent], **pipes) as process:
        assert (process.stdout.readline(), process.stderr.readline()) == (b"left\n", b"guarded\n")
        process.kill()
        assert closes(process.stdout, 60)


async def test_an_exit_is_seen_while_a_grandchild_holds_the_output():
    with contextlib.closing(Output(100)) as output:
        child = Child(["sh", "-c", "sleep 100 & echo a; echo b >&2; exit 3"], stdout=output.writer)
        assert await child.exited() == 3
        assert not child.gone
        child.kill()
        assert child.gone
    assert output.read() == b"a\nb\n"


async def test_a_wait_that_is_given_up_leaves_the_next_one_working():
    child = Child(["sleep", "100"])
    assert (await child.exited(0.01), child.wait(0.01), child.running) == (None, None, True)
    child.signal(signal.SIGTERM)
    assert await child.exited() == -signal.SIGTERM
    await asyncio.to_thread(child.kill)


async def test_only_the_end_of_a_flood_is_kept(tmp_path):
    script = "head -c 3000000 /dev/zero; echo $A; pwd -P"
    end = f"\0a\n{tmp_path.resolve()}\n".encode()
    with contextlib.closing(Output(len(end))) as output:
        env = {**os.environ, "A": "a"}
        child = Child(["sh", "-c", script], env=env, cwd=tmp_path, stdout=output.writer)
        await child.exited()
        child.kill()
        assert output.read() == end


def test_a_missing_program_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        Child([tmp_path / "missing"])
