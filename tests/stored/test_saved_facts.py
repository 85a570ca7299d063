"""A support bundle without free text, and with an unreadable claim. Never change that file."""

import json
from pathlib import Path

from tests.doctor.fake_node import doctor

STORED = Path(__file__).with_name("facts-without-text.json")


def findings(path):
    found = json.loads(doctor("--from", path, "--json").stdout)["findings"]
    return {each["id"]: each for each in found}


def test_the_matched_words_are_enough_for_a_finding():
    assert "[text A not saved]" in json.dumps(findings(STORED)["pod-rejected"])


def test_a_claim_that_was_unreadable_is_not_called_missing(tmp_path):
    document = json.loads(STORED.read_text())
    del document["facts"]["unreadable"]
    (without := tmp_path / "facts.json").write_text(json.dumps(document))
    assert findings(without).keys() - findings(STORED).keys() == {"claim-missing"}
