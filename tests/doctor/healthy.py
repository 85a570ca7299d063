"""The facts of a healthy node with a plugin of each kind, for tests to break."""

from nodeplug.doctor import facts as f

NOW = 1_800_000_000
ROOT = "/var/lib/kubelet"
CONFIG = "/etc/kubernetes/kubelet-config.yaml"
WIDGET = "example.com/widget"
DRIVER = "things.example.com"
CDI_NAME = f"{DRIVER}/thing=a"


def healthy():
    plugin = f.Socket(
        f"{ROOT}/device-plugins/widget.sock",
        "device-plugin",
        "answering",
        age=600,
        process=f.ProcessFact(20, "python3 widget.py", "S", "plugin-uid"),
        connected=True,
        type="DevicePlugin",
    )
    driver = f.Socket(
        f"{ROOT}/plugins_registry/{DRIVER}-reg.sock",
        "registration",
        "answering",
        age=600,
        process=f.ProcessFact(30, "things"),
        connected=True,
        type="DRAPlugin",
        name=DRIVER,
        versions=["v1.DRAPlugin", "v1beta1.DRAPlugin"],
        endpoint=f"{ROOT}/plugins/{DRIVER}/dra.sock",
        endpoint_state="listening",
    )
    app = f.PodFact(
        "default/app",
        "app-uid",
        phase="Running",
        created=NOW - 500,
        waiting_since=NOW - 500,
        has_sandbox=True,
        resources={WIDGET: 1},
        claims=["default/thing"],
        users=[f.User("main", 1000, [20], [WIDGET])],
    )
    holdings = [
        f.Holding("app-uid", WIDGET, host_paths=["/dev/ttyUSB0"]),
        f.Holding("app-uid", DRIVER, "default/thing", cdi_devices=[CDI_NAME]),
    ]
    return f.Facts(
        time=NOW,
        node_name="node-1",
        boot_time=NOW - 1000,
        kubelet=f.KubeletFact(10, ["kubelet"], root=ROOT, config_file=CONFIG, gate_settings=[]),
        kubelet_root=ROOT,
        plugin_directory=f"{ROOT}/device-plugins",
        kubelet_socket="listening",
        device_sockets=[plugin],
        registration_sockets=[driver],
        checkpoints=f.Checkpoints(holdings),
        device_files={"/dev/ttyUSB0": f.DeviceFile(True, 0o660, 0, 20)},
        iommu_groups={"7": {"0000:01:00.0": "vfio-pci", "0000:00:01.0": "pcieport"}},
        runtime=f.Runtime("the runtime", "/etc/containerd/config.toml", True),
        cdi=[f.CdiDirectory("/etc/cdi"), f.CdiDirectory("/var/run/cdi", devices=[CDI_NAME])],
        dra_versions=["v1", "v1beta1"],
        node=f.NodeFact("v1.34.3", "containerd://1.7.24", "b", True, {WIDGET: 2}, {WIDGET: 2}),
        pods=[app, f.PodFact("kube-system/widget-plugin", "plugin-uid", phase="Running")],
        events=[],
        slices=[f.Slice("things-1", DRIVER, "node-1", 1, 1, 4)],
        classes=[f.DeviceClass("things")],
        claims=[f.ClaimFact("default/thing", [["things"]], [DRIVER], 1)],
        metrics=f.MetricsFact("v1.34.3", True, [driver.path]),
        blocked_calls=[],
    )
