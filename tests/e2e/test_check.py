"""`nodeplug check` in its mount namespace, on our plugins and on Go ones. No cluster is needed."""

import functools
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from nodeplug.check import Hardware, run
from nodeplug.check.checks import CHECKS
from tests.check import broken, faults
from tests.check.faults import ANY_DEVICE
from tests.e2e.needs import require
from tools import go_peers

NODEPLUG = Path(sys.executable).with_name("nodeplug")
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
EXAMPLES.remove(EXAMPLES[0].with_name("network.py"))  # it needs links: see test_network.py
DRA_ONLY = ("accelerator",)
AGENT = ["--device", '{"name": "zero", "groups": [{"count": 4, "paths": [{"path": "/dev/zero"}]}]}']
OURS = {
    f"{name} {api}": [NODEPLUG, "serve", *target, "--api", api, "--listen", ""]
    for api in ("dra", "device-plugin")
    for name, target in {"agent": AGENT, **{path.stem: [path] for path in EXAMPLES}}.items()
    if api == "dra" or name not in DRA_ONLY
} | {"faultless dra": broken.command(faults.DRA, portable=False)}
# The library waits 30 s each time.
SLOW_IN_GO = ["dra.slices-restored", "dra.watch-recovers", "idle.cpu"]
TIMEOUT = 12  # the runs share the machine

LOOK_AROUND = """
set -e; account=/var/run/secrets/kubernetes.io/serviceaccount
touch /var/lib/kubelet/marker /var/run/cdi/marker /etc/cdi/marker
test -S /var/lib/kubelet/device-plugins/kubelet.sock -a -s /etc/passwd -a -s "$KUBECONFIG"
curl -sSf --noproxy '*' --cacert $account/ca.crt -H "Authorization: Bearer $(cat $account/token)" \
    https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT/api/v1/nodes/$NODE_NAME -o /dev/null
test -c /dev/dri/card0 -a -c /dev/null -a ! -e /dev/console -a "$(uname -n)" = "$NODE_NAME"
test "$(cat /sys/class/card0/vendor)" = 0x1002 -a ! -e /sys/kernel -a -S /var/run/nri/nri.sock
rm /dev/dri/card0; touch /run/marker
echo boot $(cat /proc/sys/kernel/random/boot_id)
"""
HOST_PATHS = ["/var/lib/kubelet", "/var/run/cdi", "/etc/cdi", "/var/run/secrets", "/run"]


# What a correct plugin may give the checks nothing to examine for.
OPTIONAL = [
    "hardware.*",
    "dra.manifest",
    *("*.own-device", "*.several-devices", "*.two-containers"),
    "restart.same-devices",
    "grpc.advertised",
    *(f"device-plugin.{name}" for name in ("numa-nodes", "cdi-names", "preference", "pre-start")),
]
FAKE_DEVICES = ["--device", "{name: foo, groups: [{paths: [{path: /dev/foo*}]}]}"]


def optional(result):
    return result.status == "skip" and any(fnmatchcase(result.id, glob) for glob in OPTIONAL)


def findings(*reports):
    results = [result for report in reports for result in report.checks]
    return {r.id: r.status for r in results if r.status != "pass" and not optional(r)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run is mostly waiting, so several go on at once. Each is a future of its report."""
    require("go")
    driver, plugin = go_peers.build("dra-driver"), go_peers.build("device-plugin")
    # Not threads: a run that begins during some test would count as that test's leak.
    with ProcessPoolExecutor(7, multiprocessing.get_context("spawn")) as pool:
        submit = functools.partial(pool.submit, run, timeout=TIMEOUT)
        futures = {name: submit([driver], only=[name]) for name in SLOW_IN_GO}
        futures["go dra"] = submit([driver], skip=SLOW_IN_GO)
        futures |= {
            name: submit(command) for name, command in OURS.items() if name != "faultless dra"
        }
        (manifest := tmp_path_factory.mktemp("claim") / "m.json").write_text(json.dumps(ANY_DEVICE))
        futures["faultless dra"] = submit(
            OURS["faultless dra"], hardware=Hardware(**broken.COMMANDS), claim=manifest
        )
        dev = tmp_path_factory.mktemp("dev")
        for name in ("foo0", "foo1", "foo2"):
            (dev / name).touch()
        hardware = Hardware(
            dev=dev, unplug="mv /dev/foo0 /dev/away", replug="mv /dev/away /dev/foo0"
        )
        for api in ("dra", "device-plugin"):
            agent = [NODEPLUG, "serve", *FAKE_DEVICES, "--api", api, "--listen", ""]
            futures[f"hardware {api}"] = submit(
                agent,
                hardware=hardware,
                only=["hardware", "*.own-device", "*.several-devices", "*.two-containers"],
            )
        futures["go device-plugin"] = submit([plugin])
        yield futures


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", OURS)
def test_our_plugins_pass_every_check(runs, name):
    report = runs[name].result()
    report.assert_passed(strict=True)
    applicable = [
        c.id for c in CHECKS if c.api in ("both", name.split()[1]) and not c.needs_manifest
    ]
    assert [result.id for result in report.checks] == applicable
    assert findings(report) == {}
    assert report.isolation == "namespace"


@pytest.mark.parametrize("case", [c for c in faults.CASES if c.plugin == faults.DRA], ids=str)
async def test_a_dra_check_finds_its_fault(scratch, case):
    await faults.assert_found(scratch, case)


@pytest.mark.parametrize("privileges", ["as they are", "none"])
def test_the_program_sees_a_node_and_the_host_is_unchanged(privileges, tmp_path):
    require("curl")
    for name, text in {"dev/dri/card0": "", "sys/class/card0/vendor": "0x1002"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    flags = ["--isolate=namespace", f"--dev={tmp_path}/dev", f"--sys={tmp_path}/sys"]
    # Without CAP_SYS_ADMIN the checker needs a user namespace, as an ordinary user does.
    drop = ["setpriv", "--bounding-set=-sys_admin"] if privileges == "none" else []
    before = [os.path.exists(path) for path in HOST_PATHS]
    command = [*drop, NODEPLUG, "check", *flags, "--", "sh", "-c", LOOK_AROUND]
    done = subprocess.run(command, capture_output=True, text=True)
    if drop and subprocess.run([*drop, "unshare", "-Urm", "true"]).returncode:
        assert "sudo" in done.stderr  # this machine forbids user namespaces
        return
    assert "exited with status 0" in done.stdout and "| boot " in done.stdout, done
    assert Path("/proc/sys/kernel/random/boot_id").read_text() not in done.stdout
    assert [os.path.exists(path) for path in HOST_PATHS] == before
    assert (tmp_path / "dev/dri/card0").is_file()
    assert not any(Path(path, "marker").exists() for path in HOST_PATHS)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("api", ["dra", "device-plugin"])
def test_the_agent_follows_fake_hardware(runs, api):
    report = runs[f"hardware {api}"].result()
    report.assert_passed(strict=True)
    skipped = {"hardware.break", "hardware.heal", "hardware.health-after-restart"}
    unexamined = [r for r in report.having("skip") if "does not use" not in r.detail]
    assert {result.id for result in unexamined} == skipped
    assert "foo" not in " ".join(os.listdir("/dev"))


@pytest.mark.timeout(600)
def test_a_faultless_driver_leaves_nothing_unexamined(runs):
    report = runs["faultless dra"].result()
    assert report.having("pass") == list(report.checks)


def test_a_reboot_empties_run_and_state_there_is_damaged():
    # It starts only if its state is whole, and is from this boot.
    script = """mkdir -p /run/foo; test -e /run/foo/state || echo whole >/run/foo/state
        grep -q whole /run/foo/state || exit 7
        boot=$(cat /proc/sys/kernel/random/boot_id)
        test ! -e /run/foo/started -o -d /run/foo/$boot || exit 8
        mkdir -p /run/foo/started /run/foo/$boot; exec "$@" """
    command = ["sh", "-c", script, "sh", *OURS["faultless dra"]]
    report = run(command, only=["dra.after-reboot", "dra.damaged-state"], timeout=TIMEOUT)
    assert report["dra.after-reboot"].status == "pass"
    assert "exited with status 7" in report["dra.damaged-state"].detail
    assert not os.path.exists("/run/foo")


# These come last, so that the other tests run while the Go library waits.
@pytest.mark.timeout(600)
def test_the_go_device_plugin_watches_only_files(runs):
    report = runs["go device-plugin"].result()
    assert findings(report) == {"kubelet.dropped-connection": "fail", "restart.overlap": "skip"}


@pytest.mark.timeout(600)
def test_the_go_driver_has_fixed_sockets_and_trusts_its_checkpoints(runs):
    reports = [runs[name].result() for name in ("go dra", *SLOW_IN_GO)]
    warnings = ["socket.lost", "restart.overlap", "dra.damaged-state"]
    assert findings(*reports) == dict.fromkeys(warnings, "warn") | {"dra.health": "skip"}
