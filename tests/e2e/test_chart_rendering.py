"""What Helm makes of the chart, without a cluster."""

import json
import subprocess
from importlib.metadata import version

import pytest
import yaml

from tests.e2e.needs import require
from tests.e2e.releases import objects, pod_spec
from tests.manual.samples import values_samples
from tools.generate.manifests import APIS, CHART, DEPLOY, ChartError, helm, plain_manifest, render

GROUPS = [{"paths": [{"path": "/dev/zero"}]}]
MIXED = [{"name": "old", "groups": GROUPS}, {"name": "New_1", "api": "dra", "groups": GROUPS}]
DRIVER = {"api": "dra", "driver": {"target": "/a.py", "resources": [{"name": "a"}]}}


@pytest.mark.parametrize("api", APIS)
def test_plain_manifests_are_current(api):
    assert (DEPLOY / f"{api}.yaml").read_text() == plain_manifest(api), "run `make manifests`"


@pytest.mark.parametrize("api", APIS)
def test_helm_lint(api):
    options = ["--strict", "--kube-version=1.34.0", f"--set=api={api}"]
    assert "0 chart(s) failed" in helm("lint", CHART, *options)


def test_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("nodeplug")


def test_schema_knows_every_value():
    schema = json.loads((CHART / "values.schema.json").read_text())
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert set(schema["properties"]) - {"global"} == set(values)


def test_device_plugin_mode_has_no_access_to_the_api():
    assert set(objects({})) == {"ConfigMap", "DaemonSet", "ServiceAccount"}
    assert pod_spec({})["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    ("values", "kubernetes", "surge"),
    [
        ({}, "1.34.0", 0),
        ({"api": "dra"}, "1.33.4-eks-1", 1),
        ({"api": "dra"}, "1.32.3+k3s1", 0),
        ({"api": "dra", "hostNetwork": True}, "1.34.0", 0),
        ({"devices": MIXED}, "1.34.0", 0),
    ],
)
def test_surge_only_where_two_instances_can_be_ready(values, kubernetes, surge):
    strategy = objects(values, kubernetes=kubernetes)["DaemonSet"]["spec"]["updateStrategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": 1 - surge}


@pytest.mark.parametrize(
    ("name", "class_name"),
    [("A_1", "a-1.devic.es"), ("devic.es/a", "a.devic.es"), ("b.example/a", "a.b.example")],
)
def test_a_device_class_is_named_after_its_resource(name, class_name):
    found = objects({"api": "dra", "devices": [{"name": name, "groups": GROUPS}]})["DeviceClass"]
    assert found["metadata"]["name"] == class_name
    attribute = name.removeprefix("devic.es/")
    assert found["spec"]["selectors"][0]["cel"]["expression"].endswith(f'== "{attribute}"')


def test_a_moved_root_leaves_the_device_plugin_directory():
    values = {"devices": MIXED, "kubeletRoot": "/k0s/", "cdiDirectory": "/c", "hostPaths": ["/a b"]}
    volumes = [volume for volume in pod_spec(values)["volumes"] if "hostPath" in volume]
    assert {volume["hostPath"]["path"] for volume in volumes} == {
        "/dev",
        "/var/lib/kubelet/device-plugins",
        "/k0s/plugins_registry",
        "/k0s/plugins/devic.es",
        "/k0s/pod-resources",
        "/run",
        "/c",
        "/a b",
    }


def mounts_of(values):
    """By the path in the container: the host's path, and the mount."""
    pod = pod_spec(values)
    hosts = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["volumes"]}
    mounts = pod["containers"][0]["volumeMounts"]
    assert len({mount["mountPath"] for mount in mounts}) == len(hosts) == len(pod["volumes"])
    return {mount["mountPath"]: (hosts[mount["name"]], mount) for mount in mounts}


@pytest.mark.parametrize(
    ("group", "path"),
    [
        ({"CDI": "a.b/c=*"}, "/etc/cdi"),
        ({"match": {"bus": "pci", "parentInterface": "e*"}}, "/sys"),
    ],
)
def test_the_agent_sees_more_of_the_host_only_where_a_group_needs_it(group, path):
    assert path not in mounts_of({})
    host, mount = mounts_of({"devices": [{"name": "a", "groups": [group]}]})[path]
    assert (host, mount["readOnly"]) == (path, True)


def test_a_users_own_mounts_stay_theirs():
    volumes = [{"name": name, "hostPath": {"path": f"/my/{name}"}} for name in ("cdi", "own")]
    mounts = [{"name": "cdi", "mountPath": "/a"}, {"name": "own", "mountPath": "/host/run/"}]
    found = mounts_of({"extraVolumes": volumes, "extraVolumeMounts": mounts})
    assert (found["/a"][0], found["/var/run/cdi"][0]) == ("/my/cdi", "/var/run/cdi")
    assert "/host/run" not in found


@pytest.mark.parametrize(
    ("values", "directory", "flags"),
    [
        ({}, "/run", []),
        ({"runtime": {"assumeCdi": True}}, None, ["--assume-cdi"]),
        ({"api": "dra"}, "/run", []),
        ({"devices": [{"name": "a", "groups": [{"cdi": "a.b/c=*"}]}]}, "/run", []),
        ({"driver": {"target": "/a.py"}}, "/run", []),
        (DRIVER | {"kubeletRoot": "/var/snap/microk8s/k"}, "/var/snap/microk8s/common/run", []),
        (
            DRIVER | {"runtime": {"socket": "unix:///r/c.sock"}},
            "/r",
            ["--runtime-socket=/host/r/c.sock"],
        ),
        (DRIVER | {"runtime": {"assumeCdi": True}}, None, ["--assume-cdi"]),
        (DRIVER | {"cdiDirectory": "/opt/cdi/"}, "/run", ["--cdi-directory=/opt/cdi"]),
    ],
)
def test_the_runtimes_directory_is_mounted_unless_cdi_is_assumed(values, directory, flags):
    found = {path: each for path, each in mounts_of(values).items() if path.startswith("/host")}
    mounted = [(path, host, mount["readOnly"]) for path, (host, mount) in found.items()]
    assert mounted == ([(f"/host{directory}", directory, True)] if directory else [])
    arguments = pod_spec(values)["containers"][0]["args"]
    assert [each for each in arguments if "cdi" in each or "runtime" in each] == flags


@pytest.mark.parametrize("values", [{}, DRIVER])
def test_links_lead_through_the_hosts_plugin_directory(values):
    arguments = pod_spec(values | {"pluginDirectory": "/moved/"})["containers"][0]["args"]
    assert "--host-plugin-directory=/moved" in arguments


def test_nri_brings_its_socket_and_the_namespaces():
    assert "/var/run/nri" not in mounts_of(DRIVER)
    found = mounts_of(DRIVER | {"nri": {"enabled": True, "directory": "/n", "namespaces": "/ns"}})
    assert found["/var/run/nri"][0] == "/n"
    assert found["/host/run"][1]["mountPropagation"] == "HostToContainer"
    assert (found["/ns"][0], found["/ns"][1]["mountPropagation"]) == ("/ns", "HostToContainer")


def test_a_drivers_settings_reach_its_pod():
    options = {"big": 10**7, "list": ["a&b", 1], "text": "$(HOME): 'x'"}
    pod = pod_spec(
        DRIVER
        | {
            "driver": DRIVER["driver"] | {"options": options, "deviceMetadata": True},
            "hostPID": True,
            "initContainers": [{"name": "own"}, {"name": "other", "image": "b"}],
            "startupProbe": {"failureThreshold": 600},
            "terminationGracePeriodSeconds": 0,
        }
    )
    (container,) = pod["containers"]
    assert container["args"][-4:] == [
        "--option=big=10000000",
        '--option=list=["a&b",1]',
        "--option=text=$$(HOME): 'x'",
        "--device-metadata",
    ]
    assert [each["image"] for each in pod["initContainers"]] == [container["image"], "b"]
    probe = container["startupProbe"]
    assert (probe["periodSeconds"], probe["failureThreshold"]) == (1, 600)
    assert (pod["hostPID"], pod["terminationGracePeriodSeconds"]) == (True, 0)
    assert pod["securityContext"] == {"seLinuxOptions": {"type": "spc_t"}}


def test_extra_rules_give_a_device_plugin_its_token():
    rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]}
    account = {"create": False, "name": "mine"}
    found = objects({"rbac": {"extraRules": [rule]}, "serviceAccount": account, "openShift": True})
    pod = found["DaemonSet"]["spec"]["template"]["spec"]
    assert (pod["serviceAccountName"], pod["automountServiceAccountToken"]) == ("mine", True)
    assert found["ClusterRole"]["rules"] == [rule]
    assert found["Role"]["rules"][0]["resources"] == ["securitycontextconstraints"]
    for binding in ("ClusterRoleBinding", "RoleBinding"):
        assert found[binding]["subjects"][0]["name"] == "mine"
    assert "ServiceAccount" not in found


@pytest.mark.parametrize(("key", "resource"), [("logs", "pods/log"), ("nodeProxy", "nodes/proxy")])
def test_the_reader_role_only_reads_and_its_risky_parts_are_asked_for(key, resource):
    def readable(**settings):
        rules = objects({"rbac": {"reader": {"create": True, **settings}}})["ClusterRole"]["rules"]
        assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list"}
        return {name for rule in rules for name in rule["resources"]}

    assert readable(**{key: True}) - readable() == {resource}


@pytest.mark.parametrize(
    ("setting", "kubernetes", "name"),
    [
        ("auto", "1.35.1", None),
        ("auto", "1.36.0", "devic.es/fuse"),
        (True, "1.34.0", "devic.es/fuse"),
        (False, "1.36.0", None),
    ],
)
def test_extended_resource_name(setting, kubernetes, name):
    values = {"api": "dra", "deviceClasses": {"extendedResourceName": setting}}
    spec = objects(values, kubernetes=kubernetes)["DeviceClass"]["spec"]
    assert spec.get("extendedResourceName") == name


def test_device_classes_are_optional():
    values = {"api": "dra", "driver": {"target": "/a.py"}, "deviceClasses": {"create": False}}
    assert "DeviceClass" not in objects(values | DRIVER)
    assert "ClusterRole" in objects(values)


def test_pod_monitor_finds_the_pods_port():
    found = objects({"podMonitor": {"enabled": True}})
    monitor, pod = found["PodMonitor"]["spec"], found["DaemonSet"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    port = pod["spec"]["containers"][0]["ports"][0]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert (endpoint["port"], endpoint["relabelings"][0]["targetLabel"]) == (port["name"], "node")


def test_text_in_the_configuration_stays_text():
    match = {"bus": "usb", "vendor": "0403", "product": "1e10", "serial": 'a: "{{ b }}"\n#c'}
    devices = [{"name": "no", "groups": [{"match": match}]}]
    config = objects({"devices": devices})["ConfigMap"]["data"]["config.yaml"]
    assert yaml.safe_load(config) == {"devices": devices}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("api: drs", "/api': value must be one of"),
        ("kubeletroot: /x", "kubeletroot"),
        ("kubeletRoot: relative", "/kubeletRoot"),
        ("devices: []", "nothing to offer"),
        ("devices: [{name: a, groups: [{match: {vendor: 0403}}]}]", "match/vendor"),
        ("devices: [{name: a, groups: [{usb: [{product: 1e10}]}]}]", "usb/0/product"),
        ("{api: dra, driver: {target: /foo.py}}", "driver.resources"),
        ("{api: dra, devices: [{name: a_b}, {name: a-b}]}", "both have the DeviceClass a-b"),
        ("driver: {options: {a: 1}}", "agent takes no `driver.options`"),
        ("driver: {deviceMetadata: true}", "Only DRA has metadata"),
        ("nri: {enabled: true}", "for a NetworkDriver"),
        (DRIVER | {"nri": {"enabled": True, "propagation": "Bidirectional"}}, "Only a privileged"),
        ("serviceAccount: {create: false}", "set `serviceAccount.name`"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(ChartError, match=message):
        render(values)


def test_dra_is_refused_before_1_32():
    with pytest.raises(ChartError, match=r"needs Kubernetes 1\.32"):
        render({"api": "dra"}, "1.31.4")


def test_extended_resource_name_is_refused_before_1_34():
    with pytest.raises(ChartError, match=r"needs Kubernetes 1\.34"):
        render({"api": "dra", "deviceClasses": {"extendedResourceName": True}}, "1.33.4")


@pytest.mark.parametrize("sample", values_samples(), ids=str)
def test_values_in_the_manual_render(sample):
    assert "DaemonSet" in objects(sample.text)


def test_workflow_passes_actionlint():
    workflows = list(DEPLOY.parent.glob(".github/workflows/*.yaml"))
    assert workflows
    done = subprocess.run([require("actionlint"), *workflows], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
