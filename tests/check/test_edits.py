"""Answers that real plugins give, on which the comparisons must stay quiet or must speak."""

import pytest

from nodeplug._lib.cdi.spec import ContainerEdits
from nodeplug.check import edits


def edits_of(*variables):
    return edits.combined(ContainerEdits(env=list(variables)))


@pytest.mark.parametrize(
    ("one", "other", "both", "lost"),
    [
        (["GPUS=gpu-1"], ["GPUS=gpu-10"], ["GPUS=gpu-10,gpu-1"], False),
        (["GPUS=gpu-1"], ["GPUS=gpu-10"], ["GPUS=gpu-10"], True),
        (["MASK=0x1"], ["MASK=0x2"], ["MASK=0x3"], False),
        (["QAT0=03:00.1"], ["QAT0=03:00.2"], ["QAT0=03:00.2", "QAT1=03:00.1"], False),
        (["GPU_0=a"], ["GPU_1=b"], ["GPU_1=b"], True),
        (["COUNT=1"], ["COUNT=1"], ["COUNT=2"], False),
    ],
)
def test_a_variable_may_be_merged_in_any_way(one, other, both, lost):
    assert bool(edits.missing(edits_of(*both), edits_of(*one), edits_of(*other))) == lost


@pytest.mark.parametrize(
    ("value", "device", "devices", "mistaken"),
    [
        ("gpu-1", "gpu-10", ["gpu-10", "gpu-2"], []),
        ("gpu-2", "gpu-10", ["gpu-10", "gpu-2"], ["gpu-2"]),
        ("gpu-2,gpu-10", "gpu-10", ["gpu-10", "gpu-2"], []),
        ("1", "0", ["0", "1"], []),
        ("fuse", "fuse-1", ["fuse", "fuse-1"], []),
        ("GPU-ab", "GPU-ab::1", ["GPU-ab::0", "GPU-ab::1"], []),
    ],
)
def test_only_another_devices_id_is_a_mistake(value, device, devices, mistaken):
    assert edits.mistaken_for(edits_of(f"FOO={value}"), device, devices) == mistaken


def test_a_value_that_differs_each_time_is_no_leak():
    assert not edits.leaked(edits_of("SEED=3"), edits_of("SEED=1"), edits_of("SEED=2"))
    assert edits.leaked(edits_of("IDS=1,2"), edits_of("IDS=1"), edits_of("IDS=2"))
