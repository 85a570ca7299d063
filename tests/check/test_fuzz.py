"""Damaged baselines and manifests are read or refused. `python -m` with seconds runs longer."""

import os
import pickle
import random
import tempfile
from pathlib import Path

import pytest

from nodeplug._lib.kube.manifests import objects_in, read_manifest
from nodeplug.check.baseline import parse_baseline, read_baseline
from nodeplug.check.formats import as_junit, as_markdown
from nodeplug.check.manifest.workload import read_workload
from nodeplug.errors import ConfigError
from nodeplug.kubelet.apiserver.embedded import EmbeddedApiServer
from tests import fuzzing
from tests.check.support import MANIFEST, STORED_BASELINE, report_of

OBJECTS = read_manifest(MANIFEST)
CHECKS = ("socket.lost", "dra.prepare", "kubelet.dropped-connection", "kubelet.outage", "idle.cpu")


def damaged(rng, original, read):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(fuzzing.mutate_bytes(rng, original.read_bytes()))
        return read(file.name)


def baselines(seed):
    rng = random.Random(seed)
    try:
        baseline = damaged(rng, STORED_BASELINE, read_baseline)
    except ConfigError as error:
        assert error.cause and error.fix
        return
    for _ in range(3):
        reports = [
            report_of(
                {check: rng.choice(["pass", "warn", "fail", "skip"]) for check in CHECKS},
                version,
                os.fsdecode(fuzzing.mutate_bytes(rng, "seen")),
            )
            for version in rng.sample(["1.32", "1.33", "1.34"], rng.randint(1, 3))
        ]
        comments = [text for text, entry in baseline.lines if not entry]
        baseline = parse_baseline(str(baseline.updated(reports, warnings=True)), "the update")
        assert [text for text, entry in baseline.lines if not entry] == comments
        assert baseline.updated(reports, warnings=True) == baseline
        for report in map(baseline.judge, reports):
            assert not report.outdated and all(r.accepted for r in report.having("warn", "fail"))
            assert b"<failure" not in as_junit(report, strict=True) and as_markdown(report)


def manifests(seed):
    rng = random.Random(seed)
    try:
        if seed % 3:
            odd = fuzzing.ANY_TYPE if seed % 3 == 1 else fuzzing.ODD
            objects = objects_in(fuzzing.mutate_values(rng, OBJECTS, odd), "the manifest")
        else:
            objects = damaged(rng, MANIFEST, read_manifest)
        workload = read_workload(objects, None, ["./cards"])
        EmbeddedApiServer(Path("unused")).load(workload.objects)
    except ConfigError as error:
        assert error.cause and error.fix
        return
    assert pickle.loads(pickle.dumps(workload.volumes)) == workload.volumes
    words = [*workload.arguments, *workload.environment, *workload.environment.values()]
    for volume in workload.volumes:
        assert volume.path.is_absolute() and ".." not in volume.path.parts
        for inner in (volume.sub_path, *volume.files):
            assert not inner.startswith("/") and ".." not in Path(inner).parts
        words += [str(volume.path), volume.sub_path, *volume.files]
    assert all(b"\0" not in os.fsencode(word) for word in words)  # as exec and mount need them


@pytest.mark.parametrize("fuzzer", [baselines, manifests])
def test_damage_is_read_or_refused(fuzzer):
    for seed in range(200):
        fuzzer(seed)


if __name__ == "__main__":
    fuzzing.run_for_the_given_seconds(baselines, manifests)
