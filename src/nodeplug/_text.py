"""Text for messages: foreign text made safe to show or send, counts and short lists."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def printable_lines(text: str) -> str:
    """The same, keeping the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def encodable(text: str) -> str:
    """Spell out only what UTF-8 cannot carry: the surrogates that stand for undecodable bytes."""
    if text.isascii():
        return text
    return "".join(_escape(c) if "\ud800" <= c <= "\udfff" else c for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], limit: int) -> str:
    """A list for a sentence, as in "a, b and 3 more"."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
