"""Distributions that generate their settings at each start, and where a change lasts.

These layouts come from each project's documentation and source. None of them has been run.
"""

from dataclasses import dataclass

from nodeplug._lib.host import layout
from nodeplug._lib.kube.releases import parse_version
from nodeplug.doctor.facts import Facts


@dataclass(frozen=True, kw_only=True)
class Distribution:
    name: str
    marks: tuple[str, ...]  # in its versions, or in the paths of its programs and files
    socket: str = ""  # of its own containerd
    generated: str = ""  # that containerd's configuration
    runtime: str  # where a setting lasts, for containerd,
    kubelet: str  # for the kubelet,
    api_server: str  # and for the API server
    restart: str


def _rancher(name: str, services: str) -> Distribution:
    config = f"/etc/rancher/{name.lower()}/config.yaml"
    return Distribution(
        name=name,
        marks=(f"+{name.lower()}", f"/rancher/{name.lower()}/", f"/bin/{name.lower()}"),
        socket=layout.K3S_SOCKET,
        generated=f"/var/lib/rancher/{name.lower()}/agent/etc/containerd/config.toml",
        runtime="the template {directory}/{template}",
        kubelet=f"kubelet-arg in {config}",
        api_server=f"kube-apiserver-arg in {config}",
        restart=f"restart {services}",
    )


DISTRIBUTIONS = (
    _rancher("RKE2", "rke2-server or rke2-agent"),  # first, as it has parts of k3s
    _rancher("k3s", "k3s or k3s-agent"),
    Distribution(
        name="k0s",
        marks=("+k0s", "/k0s/bin/", "/etc/k0s/"),
        socket=layout.K0S_SOCKET,
        generated="/etc/k0s/containerd.toml",
        runtime="a new .toml file in /etc/k0s/containerd.d/",
        kubelet="spec.workerProfiles in the controllers' /etc/k0s/k0s.yaml",
        api_server="spec.api.extraArgs in /etc/k0s/k0s.yaml",
        restart="run `k0s stop` and `k0s start`",
    ),
    Distribution(
        name="MicroK8s",
        marks=("/snap/microk8s/",),
        socket=layout.MICROK8S_SOCKET,
        generated="/var/snap/microk8s/current/args/containerd.toml",
        runtime="/var/snap/microk8s/current/args/containerd-template.toml",
        kubelet="/var/snap/microk8s/current/args/kubelet",
        api_server="/var/snap/microk8s/current/args/kube-apiserver",
        restart="run `snap restart microk8s`",
    ),
    Distribution(
        name="Talos",
        marks=("/etc/cri/",),
        runtime="the machine configuration, as the file /etc/cri/conf.d/20-customization.part "
        "under machine.files or as a CRICustomizationConfig",
        kubelet="machine.kubelet.extraConfig in the machine configuration",
        api_server="cluster.apiServer.extraArgs in the machine configuration",
        restart="apply it with `talosctl patch machineconfig`",
    ),
)


def detect(facts: Facts) -> Distribution | None:
    named = facts.node.distribution if facts.node else ""
    program = "".join(facts.kubelet.command[:1]) if facts.kubelet else ""
    texts = [facts.kubelet_version, program, facts.runtime.config_file if facts.runtime else ""]
    for each in DISTRIBUTIONS:
        if each.name == named or program.startswith(each.name):  # k3s sets its process's title
            return each
        if any(mark in text for mark in each.marks for text in texts):
            return each
    return None


def runtime_file(facts: Facts) -> str:
    """Where a setting of the container runtime belongs."""
    in_use = facts.runtime.config_file if facts.runtime else ""
    if not (found := detect(facts)):
        return in_use or "the runtime's configuration"
    generated = in_use if "/agent/etc/containerd/" in in_use else found.generated  # --data-dir
    is_v2 = (parse_version(facts.runtime_version) or (1,)) >= (2,)
    place = found.runtime.format(
        directory=generated.rpartition("/")[0],
        template="config-v3.toml.tmpl" if is_v2 else "config.toml.tmpl",
    )
    return f"{place} ({found.name} overwrites the file that containerd reads)"


def restart_runtime(facts: Facts) -> str:
    found = detect(facts)
    return found.restart if found else "restart the runtime"
