"""Registration through `plugins_registry`."""

import contextlib
from urllib.parse import quote

from nodeplug._lib.wire.errors import Code, RpcError
from tests.fidelity.scenario import RUNNING, scenario
from tests.fidelity.scripted import header_sniffer

PREFIX = "RegisterPlugin error -- "


async def refusal(node, plugin, path):
    await node.noticing(plugin.announce_at(path), "refused")
    await node.until(lambda: plugin.statuses)
    registered, error = plugin.statuses[0]
    assert not registered
    return error


@scenario("1.29", "1.32-dra-off")
async def a_dra_driver_is_refused_for_ever_while_the_gate_is_off(node):
    driver = node.dra_driver()
    socket = driver.registration_socket
    expected = f"{PREFIX}no handler registered for plugin type: DRAPlugin at socket {socket}"
    assert await refusal(node, driver, socket) == expected
    await node.pass_time(1)
    await node.until(lambda: len(driver.statuses) > 1)
    assert set(driver.statuses) == {(False, expected)}


@scenario("1.24", "1.34")
async def an_unknown_plugin_type_is_refused(node):
    driver = node.dra_driver()
    driver.info.type = "Toaster"
    socket = driver.registration_socket
    assert await refusal(node, driver, socket) == (
        f"{PREFIX}no handler registered for plugin type: Toaster at socket {socket}"
    )


@scenario("1.24", "1.34")
async def a_device_plugin_registers_through_the_watcher(node):
    plugin = node.device_plugin()
    await plugin.announce_at(node.registry / f"{node.name}.sock", plugin.routes())
    await node.until_capacity(3, 3)
    await node.until(lambda: plugin.statuses)
    assert plugin.statuses == [(True, "")]
    assert [name for name, _ in plugin.calls] == ["GetDevicePluginOptions", "ListAndWatch"]
    (node.registry / f"{node.name}.sock").unlink()
    await node.until_capacity(3, 0)
    await node.until(lambda: not plugin.streams)


@scenario("1.25", "1.34")
async def the_watcher_checks_a_device_plugins_version_and_name(node):
    old, misnamed = node.device_plugin("a"), node.device_plugin("b")
    old.info.supported_versions[:] = ["v1alpha", "v2"]
    misnamed.info.name = "nodomain"
    failed = f"{PREFIX}plugin validation failed with err: "
    assert await refusal(node, old, node.registry / f"{node.name}-a.sock") == (
        f"{failed}manager version, v1beta1, is not among plugin supported versions [v1alpha v2]"
    )
    assert await refusal(node, misnamed, node.registry / f"{node.name}-b.sock") == (
        f'{failed}invalid name of device plugin socket: the ResourceName "nodomain" is invalid'
    )


@scenario("1.34")
async def a_failure_in_the_register_step_is_not_retried(node):
    plugin = node.device_plugin(options=RpcError(Code.INTERNAL, "no"))
    await plugin.listen()
    plugin.info.endpoint = str(plugin.socket)
    assert await refusal(node, plugin, node.registry / f"{node.name}.sock") == (
        f"{PREFIX}plugin registration failed with err: failed to get device plugin options: "
        "rpc error: code = Internal desc = no"
    )
    await node.pass_time(5)
    assert len(plugin.statuses) == 1


@scenario("1.34")
async def a_failed_get_info_is_retried_and_the_plugin_is_not_told(node):
    driver = node.dra_driver()
    info = driver.info
    asked = []
    driver.info = lambda request: info if asked else asked.append(1) or RpcError(Code.ABORTED, "no")
    await node.noticing(driver.announce(), "refused")
    await node.pass_time(1)
    await node.until(lambda: driver.statuses)
    assert driver.statuses == [(True, "")]


@scenario("1.34")
async def dot_names_are_ignored_and_subdirectories_are_not(node):
    hidden, in_hidden, nested = (node.dra_driver(instance) for instance in "abc")
    await hidden.announce_at(node.registry / f".{node.name}.sock")
    await in_hidden.announce_at(node.registry / f".{node.name}" / "b.sock")
    await nested.announce_at(node.registry / node.name / "no-suffix")
    await node.until(lambda: nested.statuses)
    await node.pass_time(2)
    assert (hidden.statuses, in_hidden.statuses, nested.statuses) == ([], [], [(True, "")])


@scenario("1.34")
async def renaming_a_socket_away_does_not_deregister(node):
    driver = await node.serving_driver()
    aside = node.root / "plugins" / f"{node.name}-aside"
    driver.registration_socket.rename(aside)
    node.cleanup.callback(aside.unlink)
    await node.pass_time(2)
    _, outcome = await node.run(claims=[await node.claim()])
    assert outcome == RUNNING


@scenario("1.32", "1.34")
async def a_driver_without_a_known_service_is_refused(node):
    silent, strange = node.dra_driver("a"), node.dra_driver("b")
    silent.info.supported_versions[:] = []
    strange.info.supported_versions[:] = ["v9.DRAPlugin"]

    def expected(driver, why):
        what = f"invalid versions of plugin {node.driver}"
        if node.minor >= 34:
            what = (
                f"invalid supported gRPC versions of DRA driver plugin {node.driver} "
                f"at endpoint {driver.service_socket}"
            )
        return f"{PREFIX}plugin validation failed with err: {what}: {why}"

    assert await refusal(node, silent, silent.registration_socket) == expected(
        silent, "empty list of supported gRPC services (aka supported versions)"
    )
    if node.minor < 34:  # it silently falls back to the alpha service
        await node.register(strange)
        return
    assert await refusal(node, strange, strange.registration_socket) == expected(
        strange,
        'none of services supported by the plugin (["v9.DRAPlugin"]) '
        'are supported by the kubelet (["v1.DRAPlugin" "v1beta1.DRAPlugin"])',
    )


@scenario("1.33", "1.34")
async def an_endpoint_is_registered_only_once(node):
    first, second = await node.serving_driver("a"), node.dra_driver("b")
    second.info.endpoint = first.info.endpoint
    noun = "DRA driver plugin" if node.minor >= 34 else "plugin"
    assert await refusal(node, second, second.registration_socket) == (
        f"{PREFIX}plugin registration failed with err: "
        f"endpoint {first.service_socket} already registered for {noun} {node.driver}"
    )


@scenario("1.25", "1.29", "1.34")
async def the_authority_header_on_registration_and_device_plugin_sockets(node):
    registration, plugin = node.registry / f"{node.name}.sock", node.device_plugin()
    async with header_sniffer(registration) as headers:
        await node.until(lambda: headers)
    encoded = quote(str(registration), safe="")
    assert headers[":authority"] == (encoded if node.minor >= 29 else str(registration))
    async with header_sniffer(plugin.socket) as headers:
        with contextlib.suppress(RpcError):
            await plugin.register()
        await node.until(lambda: headers)
    assert headers[":authority"] == ("localhost" if node.minor >= 26 else str(plugin.socket))


@scenario("1.32", "1.34")
async def the_authority_header_on_a_dra_service_socket(node):
    driver = node.dra_driver()
    async with header_sniffer(driver.service_socket) as headers:
        await driver.announce()
        await node.until(lambda: driver.statuses)
        if node.minor < 34:  # it dials only when it has a call to make
            await node.publish()
            await node.run(claims=[await node.claim()])
        await node.until(lambda: headers)
    encoded = quote(str(driver.service_socket), safe="")
    assert headers[":authority"] == ("localhost" if node.minor >= 34 else encoded)
