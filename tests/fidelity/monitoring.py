"""DRA: the connections to a driver, and when its slices are wiped."""

from tests.fidelity.claims import failure
from tests.fidelity.scenario import RUNNING, scenario
from tests.fidelity.scripted import END


async def wiped_after_the_delay(node, since):
    await node.pass_time(25)
    assert await node.has_slices() or node.now() - since >= 29
    await node.pass_time(5)
    await node.until_equal(node.has_slices, False, seconds=20)


async def never_wiped(node, seconds=34):
    await node.pass_time(seconds)
    assert await node.has_slices()


@scenario("1.32", "1.33", "1.34")
async def a_driver_is_killed_and_leaves_its_sockets(node):
    driver = await node.serving_driver()
    if node.minor < 34:  # nothing notices, and its slices attract pods for ever
        await driver.die()
        await never_wiped(node)
        return
    since = node.now()
    await node.noticing(driver.die(), "wipe-queued")
    await wiped_after_the_delay(node, since)


@scenario("1.32", "1.33", "1.34")
async def a_driver_exits_and_removes_its_sockets(node):
    driver = await node.serving_driver()
    since = node.now()
    await node.noticing(driver.exit(), "deregistered")
    if node.minor < 33:
        await node.until_equal(node.has_slices, False, seconds=20)
        return
    await wiped_after_the_delay(node, since)


@scenario("1.34")
async def a_reconnect_before_the_wipe_cancels_it(node):
    driver = await node.serving_driver()
    await node.noticing(driver.die(), "wipe-queued")
    await node.pass_time(4)
    await driver.listen()  # only the service socket: the kubelet has to dial by itself
    await node.noticing(node.pass_time(10), "wipe-cancelled")
    await never_wiped(node, 20)
    assert len(driver.statuses) == 1


@scenario("1.34")
async def a_reconnect_after_the_wipe_serves_pods_again(node):
    driver = await node.serving_driver()
    since = node.now()
    await node.noticing(driver.die(), "wipe-queued")
    await wiped_after_the_delay(node, since)
    await node.register(driver)
    await node.publish()
    _, outcome = await node.run(claims=[await node.claim()])
    assert outcome == RUNNING


@scenario("1.34")
async def a_service_socket_that_listens_after_registration(node):
    driver = node.dra_driver()
    await node.noticing(driver.announce(), "registered")
    await node.until(lambda: driver.statuses == [(True, "")])
    await node.publish()
    await node.pass_time(2)
    await driver.listen()
    await node.noticing(node.pass_time(10), "wipe-cancelled")
    _, outcome = await node.run(claims=[await node.claim()])
    assert outcome == RUNNING
    await never_wiped(node, 22)


@scenario("1.34")
async def a_service_socket_that_never_listens(node):
    driver = node.dra_driver()
    await node.publish()
    since = node.now()
    await node.noticing(driver.announce(), "wipe-queued")
    await wiped_after_the_delay(node, since)


@scenario("1.34")
async def a_call_fails_at_once_while_the_driver_is_down(node):
    driver = await node.serving_driver()
    await node.noticing(driver.die(), "disconnected")
    await node.pass_time(3)
    _, outcome = await node.run(claims=[await node.claim()])
    assert outcome == failure(
        node,
        "NodePrepareResources: rpc error: code = Unavailable desc = connection error: desc = "
        f'"transport: Error while dialing: dial unix {driver.service_socket}: '
        'connect: connection refused"',
    )


@scenario("1.33", "1.34")
async def the_newest_instance_is_called_and_the_older_when_that_is_gone(node):
    old, new = await node.serving_driver("a"), node.dra_driver("b")
    await node.register(new)
    first, second = await node.claim(), await node.claim()
    await node.run(claims=[first])
    if node.minor >= 34:
        await node.noticing(new.die(), "disconnected")
    else:  # it does not monitor, so the socket has to go
        await node.noticing(new.exit(), "deregistered")
    await node.pass_time(3)
    await node.run(claims=[second])
    assert (new.claims_in("prepare"), old.claims_in("prepare")) == ([[first]], [[second]])


@scenario("1.32")
async def removing_a_replaced_instances_socket_deregisters_the_live_one(node):
    old, new = await node.serving_driver("a"), node.dra_driver("b")
    await node.register(new)
    await old.exit()
    await node.until_equal(node.has_slices, False, seconds=20)


@scenario("1.34")
async def the_health_stream_is_opened_unasked_and_again_after_it_ends(node):
    driver = await node.serving_driver()
    await node.until(lambda: driver.streams)
    since = node.now()

    async def end():
        driver.send(END)

    await node.noticing(end(), "reply", call="NodeWatchResources")
    await node.pass_time(3)
    assert len(driver.called("NodeWatchResources")) == 1 or node.now() - since >= 5
    await node.pass_time(2)
    await node.until(lambda: len(driver.called("NodeWatchResources")) == 2)
