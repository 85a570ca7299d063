import itertools

import pytest

import nodeplug
from nodeplug.plugin import inventory
from nodeplug.plugin.server import scan_once
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.snapshot import take_snapshot
from tests.plugin.rig import NAME, Listed, devices
from tools.waiting import eventually

BAD_SCANS = {
    "yielded a str": lambda: ["a"],
    "returned a NoneType": lambda: None,
    "more than 100,000 devices": lambda: itertools.repeat(*devices("a")),
    "more than 100,000 resources": lambda: itertools.repeat(nodeplug.Resource("foo")),
}
INVALID = {
    "duplicate device ID 'x'": lambda: devices("x", "x"),
    "invalid resource name 'example.ai/no good'": lambda: devices("x", resource="no good"),
    "at most 4,194,304": lambda: devices(*(f"{i}{'x' * 50_000}" for i in range(84)), resource="z"),
    "cannot set the owner": lambda: devices("x", nodes=[nodeplug.DeviceNode("/a", gid=1)]),
    "both APIs": lambda: [nodeplug.Resource("z", api=api) for api in ("dra", "device-plugin")],
}


@pytest.mark.parametrize("message", INVALID)
async def test_an_invalid_device_costs_only_itself(rig, caplog, message):
    driver = Listed(*devices("a"), *INVALID[message]())
    plugin = await rig.serve(driver)
    await rig.healthy_are(["a"])
    driver.change([*devices("b"), *INVALID[message]()])
    await rig.healthy_are(["b"])
    assert (await rig.run_pod({NAME: 1})).devices == {NAME: ["b"]}
    assert (caplog.text.count(message), plugin.status.ready) == (1, True)


@pytest.mark.parametrize("message", INVALID)
async def test_with_nothing_valid_it_is_not_ready_until_that_changes(rig, message):
    plugin = await rig.serve(Listed(*INVALID[message]()), wait=False)
    await rig.wait_until(lambda: message in plugin.status.reason)
    plugin.driver.change(devices("a"))
    await rig.wait_until(lambda: plugin.status.ready)


@pytest.mark.parametrize("message", INVALID)
async def test_a_dry_run_fails_for_it(rig, message):
    with pytest.raises(nodeplug.DriverError, match=message):
        await rig.serve(Listed(*devices("a"), *INVALID[message]()), dry_run=True)


def test_the_limit_counts_all_resources_and_stops_at_the_first_too_many():
    found = [nodeplug.Device(f"d{n}", resource=f"r{n % 200}") for n in range(100_002)]
    assert len(list(take_snapshot(found[2:], "example.ai", "dra").devices())) == 100_000
    with pytest.raises(nodeplug.DriverError, match="more than 100,000 devices"):
        take_snapshot(rest := iter(found), "example.ai", "dra")
    assert list(rest) == found[-1:]


@pytest.mark.parametrize("message", BAD_SCANS)
async def test_a_bad_first_scan_ends_serving_before_anything_is_offered(rig, message):
    driver = Listed()
    driver.found = BAD_SCANS[message]()
    error = await rig.failure_of(driver)
    assert isinstance(error, nodeplug.DriverError)
    assert message in error.cause
    assert (bool(error.fix), error.__cause__, rig.registrations()) == (True, None, 0)


@pytest.mark.parametrize("message", BAD_SCANS)
async def test_a_bad_later_scan_keeps_the_last_good_one(rig, caplog, message):
    driver = Listed()
    await rig.serve(driver)
    driver.change(BAD_SCANS[message]())
    await eventually(lambda: message in caplog.text)
    assert (await rig.run_pod({NAME: 2})).devices == {NAME: ["a", "b"]}
    assert "Traceback" not in caplog.text


async def test_three_failures_make_devices_unhealthy_until_a_scan_works(rig, caplog):
    driver = Listed()
    plugin = await rig.serve(driver)
    good = plugin.snapshot
    for cause in ("is slow", "is down", "is gone"):
        assert plugin.snapshot is good
        driver.change(OSError(f"the bus {cause}"))
        await eventually(lambda cause=cause: f"the bus {cause}" in caplog.text)
    await rig.healthy_are([])
    assert rig.resources[NAME].capacity == 2
    driver.found = devices("a", "b")
    rig.clock.advance(10)
    await rig.healthy_are(["a", "b"])


async def test_a_failure_that_repeats_is_logged_once(rig, caplog):
    driver = Listed()
    await rig.serve(driver)
    driver.change(OSError("the bus is down"))
    await rig.wait_until(lambda: driver.rescan() or not rig.resources[NAME].healthy)
    assert caplog.text.count("Traceback") == 1


async def test_hardware_that_is_late_at_boot_is_waited_for(rig):
    driver = Listed()
    driver.found = OSError("not loaded yet")
    plugin = await rig.serve(driver, wait=False)
    await eventually(lambda: "raised OSError" in plugin.status.reason)
    assert [reason.kind for reason in plugin.status.reasons] == ["starting", "discovery"]
    assert rig.sockets() == []
    driver.change(devices("a"))
    await plugin.wait_ready()


async def test_paths_are_watched_though_the_first_scan_fails(rig, monkeypatch):
    monkeypatch.setattr(inventory, "_FIRST_RETRY_SECONDS", 9000)
    monkeypatch.setattr(inventory, "_RETRY_SECONDS", 9000)
    driver = Listed()
    driver.watch = path = rig.root / "firmware"
    driver.discover = lambda: path.stat() and devices("a")
    plugin = await rig.serve(driver, wait=False)
    await eventually(lambda: "FileNotFoundError" in plugin.status.reason)
    path.touch()
    await plugin.wait_ready()


async def test_the_interval_rescans(rig):
    driver = Listed()
    driver.interval = 1000
    await rig.serve(driver)
    driver.found = devices("c")
    rig.clock.advance(1000)
    await rig.healthy_are(["c"])


async def test_watched_paths_rescan_and_a_burst_folds(rig):
    directory = rig.root / "not/yet"

    class Files(Listed):
        watch = (directory / "tty*",)
        scans = 0

        def discover(self):
            self.scans += 1
            return [nodeplug.Resource("foo"), *devices(*(p.name for p in directory.glob("tty*")))]

    driver = Files()
    await rig.serve(driver)
    assert rig.resources[NAME].capacity == 0
    directory.mkdir(parents=True)
    for i in range(300):
        (directory / f"tty{i}").touch()
    await rig.wait_for_resource(NAME, healthy=300)
    assert driver.scans <= 5


def test_the_order_of_discovery_does_not_matter():
    found = [*devices("b", "a"), *devices("a", resource="other.io/bar")]
    one, other = (take_snapshot(f, "example.ai", "dra") for f in (found, found[::-1]))
    assert one == other
    assert [(o.name, list(o.devices)) for o in other.offers("dra")] == [
        (NAME, ["a", "b"]),
        ("other.io/bar", ["a"]),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": ""}, "Bad.name is ''"),
        ({"stop": False}, "Bad.stop is of type bool, but stop is a hook's name"),
        ({"interval": 0}, "positive number"),
        ({"timeouts": {"allocate": 1}}, "use nodeplug.Timeouts"),
        ({"discover": nodeplug.Driver.discover}, "no discover hook"),
    ],
)
async def test_bad_settings(settings, message):
    with pytest.raises(nodeplug.DriverError, match=message):
        await scan_once(type("Bad", (Listed,), settings)(), Settings())
