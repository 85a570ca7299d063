"""Seeded mutations of logs and saved facts. `python -m tests.doctor.test_fuzz 120` runs longer."""

import io
import json
import random

import msgspec

from nodeplug.doctor import storage
from nodeplug.doctor.diagnose import diagnose
from nodeplug.doctor.logs import read_log
from nodeplug.errors import ConfigError
from tests.doctor.faults import FAULTS, broken
from tests.doctor.log_forms import FORMS
from tests.doctor.messages.samples import MESSAGES
from tests.fuzzing import mutate_bytes, mutate_values, places, run_for_the_given_seconds

LOGS = [*FORMS.values(), *(message for _, _, message in MESSAGES)]


def assert_printable(report):
    document = json.loads(msgspec.json.encode(report))
    texts = [parent[key] for parent, key in places(document) if isinstance(parent[key], str)]
    assert all(text.isprintable() for text in texts)


def fuzz_log(seed):
    rng = random.Random(seed)
    data = b"".join(mutate_bytes(rng, log) for log in rng.sample(LOGS, 3))
    report = read_log(io.BytesIO(data), "log")
    assert_printable(report)
    return bool(report.findings)


def fuzz_facts(seed):
    rng = random.Random(seed)
    facts = json.loads(msgspec.json.encode(broken(*rng.choice(FAULTS)[2])))
    facts = mutate_values(rng, facts)
    data = json.dumps({"kind": storage.KIND, "version": 1, "facts": facts}).encode()
    try:
        loaded = storage.decode(mutate_bytes(rng, data) if seed % 5 == 0 else data, "file")
    except ConfigError as error:
        assert str(error).isprintable()
        return False
    assert_printable(diagnose(loaded))
    return True


def test_any_log_gives_a_printable_report():
    assert sum(map(fuzz_log, range(150))) > 75


def test_any_saved_file_gives_a_printable_report_or_one_error():
    assert sum(map(fuzz_facts, range(150))) > 50


if __name__ == "__main__":
    run_for_the_given_seconds(fuzz_log, fuzz_facts)
