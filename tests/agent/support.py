from unittest.mock import Mock

from nodeplug import Allocation, Device
from nodeplug.agent import load_agent
from nodeplug.model import NO_EDITS, merge

STICK = "{bus: usb, vendor: 0403, product: 6001}"
ZIGBEE = (
    "{name: zigbee, groups: [{match: {bus: usb, serial: A1000001}, "
    "expose: [{subsystem: tty, mountPath: /dev/zigbee}]}]}"
)

# The resources that generic-device-plugin's manifest offers.
SHIPPED = [
    {
        "name": "serial",
        "groups": [
            {"paths": [{"path": f"/dev/{name}*"}]}
            for name in ("ttyUSB", "ttyACM", "tty.usb", "cu.", "cuaU", "rfcomm")
        ],
    },
    {"name": "video", "groups": [{"paths": [{"path": "/dev/video0"}]}]},
    {"name": "fuse", "groups": [{"count": 10, "paths": [{"path": "/dev/fuse"}]}]},
    {"name": "audio", "groups": [{"count": 10, "paths": [{"path": "/dev/snd"}]}]},
    {
        "name": "capture",
        "groups": [
            {
                "paths": [
                    {"path": f"/dev/snd/controlC{card}", "mountPath": "/dev/snd/controlC0"},
                    {"path": f"/dev/snd/pcmC{card}D0c", "mountPath": "/dev/snd/pcmC0D0c"},
                ]
            }
            for card in range(4)
        ],
    },
]


def agent_for(root, *devices, config=None, domain=None, api=None, environ=None, usual=False):
    agent = load_agent(
        config=config, devices=devices, domain=domain, api=api, environ=environ or {}, usual=usual
    )
    agent.host_root = root
    if usual:
        agent.plugin = Mock()
        agent.start()
        del agent.plugin
    return agent


def scan(agent):
    """The devices by ID."""
    devices = [item for item in agent.discover() if isinstance(item, Device)]
    by_id = {device.id: device for device in devices}
    assert len(by_id) == len(devices)
    return by_id


def scan_group(root, group, resource=""):
    return scan(agent_for(root, f"{{name: x, {resource} groups: [{{{group}}}]}}"))


def given(item):
    """The nodes of a device or of edits, as {container path: host path}."""
    return {node.container_path: node.host_path for node in item.nodes}


def allocate(agent, *devices):
    edits = agent.prepare(Allocation("a", "device-plugin", devices))
    return merge(devices, edits or NO_EDITS)


def touch(root, *host_paths):
    for host_path in host_paths:
        path = root / host_path.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def make(root, entries):
    """Each entry is a file's text, `-> target` for a link, or None for a directory."""
    for name, value in entries.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if value is None:
            path.mkdir()
        elif value.startswith("-> "):
            path.symlink_to(value[3:].format(root=root))
        else:
            path.write_text(value)
    return root
