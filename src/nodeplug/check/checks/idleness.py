"""What the program does when there is nothing to do."""

from nodeplug.check.context import CheckContext
from nodeplug.check.definition import check
from nodeplug.check.errors import Fail, Skip
from nodeplug.host.procfs import PROC

_RESTS = 10


async def _require_rest(context: CheckContext, when: str) -> None:
    """Time on a CPU would depend on the machine's load. A loop that never sleeps does not."""
    await context.at_rest()
    if not (family := PROC.family(context.program.pid)):
        raise Skip("this system has no /proc")
    rests = 0

    def rested() -> bool:
        nonlocal rests
        rests += not any(map(PROC.is_busy, family))
        return rests >= _RESTS

    if not await context.until(rested, context.limits.call):
        raise Fail(f"{when}, it kept a CPU busy for {context.limits.call:g} s")


@check(
    "idle.cpu",
    "An idle program leaves the CPU alone",
    severity="warn",
    expected="All its threads sleep now and then, also after a kubelet restart.",
    why="A loop that spins takes a core on every node, for as long as the plugin runs.",
    fix="Wait in every loop. Leave one whose channel, stream or event source has closed or failed.",
    needs=("kubelet.restart", "dra.slices-restored"),
    sources=(
        "NVIDIA/k8s-device-plugin#99",
        "NVIDIA/k8s-device-plugin#1542",
        "NVIDIA/k8s-device-plugin#1937",
    ),
)
async def cpu(context: CheckContext) -> str:
    await _require_rest(context, "with nothing to do")
    await context.come_back("a kubelet restart")
    await _require_rest(context, "after a kubelet restart")
    return "it rests"
