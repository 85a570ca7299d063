"""The rules, and the order in which their findings are shown.

A rule reads only facts, so saved facts give the same findings as the node that they came from.
"""

from collections.abc import Iterable

from nodeplug.doctor.facts import Facts
from nodeplug.doctor.report import Finding, worst_first
from nodeplug.doctor.rules import (
    admission,
    cdi,
    coverage,
    devices,
    lifecycle,
    plugins,
    pods,
    scheduling,
    versions,
)
from nodeplug.doctor.rules.rule import words_of

# Causes come before what they lead to, so that the first finding is the one to act on. A pod is
# left to the first rule that accounts for it, so its rules follow its stages.
RULES = (
    cdi.cdi_spec_crashes_runtime,
    versions.checkpoint_corrupt,
    versions.kubelet_down,
    versions.node_not_ready,
    admission.admission_stuck,
    plugins.plugin_frozen,
    versions.dra_gate_off,
    versions.dra_version_mismatch,
    versions.dra_api_not_served,
    pods.plugin_crashing,
    pods.plugin_not_starting,
    plugins.socket_not_watched,
    plugins.endpoint_unreachable,
    plugins.plugin_not_registered,
    plugins.slices_of_dead_driver,
    plugins.socket_stale,
    cdi.cdi_off,
    cdi.cdi_directory_not_read,
    cdi.cdi_directory_read_only,
    cdi.cdi_spec_invalid,
    cdi.cdi_spec_missing,
    versions.kubelet_idle_deadlock,
    versions.kubelet_skips_claims,
    plugins.driver_without_slices,
    plugins.pool_incomplete,
    devices.iommu_group_not_viable,
    devices.allocation_forgotten,
    devices.device_node_gone,
    devices.device_replugged,
    devices.device_withdrawn,
    devices.resource_unavailable,
    devices.devices_unhealthy,
    devices.device_unreadable,
    scheduling.resource_not_offered,
    scheduling.class_not_offered,
    scheduling.claim_missing,
    scheduling.selector_unmet,
    scheduling.devices_not_published,
    scheduling.devices_too_few,
    scheduling.devices_held,
    scheduling.resource_left_over,
    scheduling.binding_conditions_pending,
    scheduling.pod_unscheduled,
    admission.rejected_after_reboot,
    admission.rejected_devices_held,
    admission.topology_mismatch,
    admission.pod_rejected,
    pods.runtime_handler_missing,
    pods.pod_held_up,
    pods.unprepare_stuck,
    pods.image_not_pulled,
    pods.pod_starting,
    pods.pod_unexplained,
    versions.dra_gate_leftover,
    coverage.too_slow,
    coverage.nothing_examined,
)
_RANKS = {rule.id: rank for rank, rule in enumerate(RULES)}


def findings(facts: Facts) -> list[Finding]:
    found, unexplained = [], lifecycle.stuck_pods(facts)
    for rule in RULES:
        found += (own := rule(facts, unexplained))
        if settled := {name for finding in own for name in finding.pods}:
            unexplained = [stuck for stuck in unexplained if stuck.pod.name not in settled]
    return in_order(found)


def rests_on_running_pods(facts: Facts) -> bool:
    """Whether there is a finding that a pod which is just ending would cause too."""
    return any(rule(facts, []) for rule in (devices.allocation_forgotten, cdi.cdi_spec_missing))


def likeness(finding: Finding) -> tuple[object, ...]:
    """Equal for findings that say the same of different nodes."""
    words = words_of(finding.evidence) if RULES[_RANKS[finding.id]].by_words else ()
    return finding.id, finding.severity, finding.title, finding.step, words


def in_order(found: Iterable[Finding]) -> list[Finding]:
    return worst_first(sorted(found, key=lambda finding: _RANKS[finding.id]))
