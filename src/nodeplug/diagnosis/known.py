"""The form of an entry in the catalogue of known messages."""

import re
from dataclasses import dataclass
from typing import Literal

# Every repeat is bounded, so that no line of a hostile log can make a search slow.
NAME = r"[A-Za-z0-9][\w./-]{0,316}\w"
_PATH = r"/[\w./@+-]{1,200}"
SOCKET = rf"(?:at socket|dial unix) ({_PATH}\w)|(?<![\w./@+-])({_PATH}\.sock(?:et)?)\b"


@dataclass(frozen=True, slots=True)
class Diagnosis:
    id: str
    title: str
    cause: str
    fix: str
    severity: Literal["error", "warning"] = "error"
    subject: str = ""
    """The socket, resource, driver or claim that the message names, if it names one."""
    follows: tuple[str, ...] = ()
    """IDs of the diagnoses that, about the same subject, make this one a mere consequence."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Known:
    id: str
    phrases: tuple[str, ...]
    """Literal texts, one of which must appear. None holds a quote, since logs escape those."""
    context: str = ""
    """A pattern that must also be found, where the phrases are too common by themselves."""
    subject: str = SOCKET
    """A pattern whose first matching group is the subject."""
    title: str
    cause: str
    fix: str
    severity: Literal["error", "warning"] = "error"
    follows: tuple[str, ...] = ()

    def match(self, message: str) -> Diagnosis | None:
        """Diagnose a message that holds one of the phrases."""
        if not re.search(self.context, message):
            return None
        found = re.search(self.subject, message)
        subject = next(filter(None, found.groups()), "") if found else ""
        return Diagnosis(
            self.id, self.title, self.cause, self.fix, self.severity, subject, self.follows
        )
