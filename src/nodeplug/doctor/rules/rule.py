"""The form of a rule: a pure function from facts, or from one stuck pod, to symptoms."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nodeplug.doctor.facts import Facts
from nodeplug.doctor.report import Finding, Severity, few, some
from nodeplug.doctor.rules.lifecycle import Stage, StuckPod


@dataclass(frozen=True)
class Symptom:
    title: str
    evidence: list[str]
    fix: str
    severity: Severity | None = None  # None: the rule's worst
    inferred: bool = False
    stage: Stage | None = None
    pods: Sequence[str] = ()  # those that it accounts for, which later pod rules leave alone


Symptoms = Iterator[Symptom]
Check = Callable[[Facts], Symptoms]
PodCheck = Callable[[StuckPod], Symptom | None]


@dataclass(frozen=True)
class Rule:
    id: str
    severity: Severity
    summary: str
    check: Callable[[Facts, list[StuckPod]], Symptoms]
    most_lines: int = 8
    by_words: bool = False  # its title names no cause, so only its evidence tells two apart

    def __call__(self, facts: Facts, unexplained: list[StuckPod]) -> list[Finding]:
        return [
            Finding(
                self.id,
                symptom.severity or self.severity,
                symptom.title,
                few(symptom.evidence, self.most_lines),
                symptom.fix,
                symptom.inferred,
                step=symptom.stage or "",
                pods=list(symptom.pods),
            )
            for symptom in self.check(facts, unexplained)
        ]


def rule(severity: Severity, summary: str) -> Callable[[Check], Rule]:
    """Make a rule, whose ID is the function's name. `severity` is the worst that it reports."""
    return lambda check: Rule(_id(check), severity, summary, lambda facts, _: check(facts))


def pod_rule(
    severity: Severity, summary: str, *, early: bool = False, by_words: bool = False
) -> Callable[[PodCheck], Rule]:
    """The same for the pods that are due, and that no earlier rule has accounted for.

    An `early` rule rests on a plain failure, so it does not wait. Equal symptoms are folded.
    """

    def make(check: PodCheck) -> Rule:
        def fold(facts: Facts, stuck_pods: list[StuckPod]) -> Symptoms:
            groups = defaultdict(list)
            for stuck in stuck_pods:
                if (early or stuck.due) and (symptom := check(stuck)):
                    words = words_of(symptom.evidence) if by_words else ()
                    key = symptom.title, symptom.severity, symptom.stage or stuck.stage, words
                    groups[key].append((stuck, symptom))
            for group in groups.values():
                (first, symptom), names = group[0], [stuck.pod.name for stuck, _ in group]
                evidence = [f"Pod {first.pod.name} {first.state}."]
                evidence += [f"Likewise: {some(names[1:])}."] if names[1:] else []
                yield replace(
                    symptom,
                    evidence=evidence + symptom.evidence,
                    stage=symptom.stage or first.stage,
                    pods=names,
                )

        return Rule(_id(check), severity, summary, fold, most_lines=20, by_words=by_words)

    return make


def words_of(evidence: list[str]) -> tuple[str, ...]:
    """Without names, numbers and the lines that list pods, so that repeats are equal."""
    lines = (line for line in evidence if not line.startswith(("Pod ", "Likewise: ")))
    return tuple(word for line in lines for word in line.split() if word.strip(".,:").isalpha())


def _id(check: Check | PodCheck) -> str:
    return check.__name__.replace("_", "-")
