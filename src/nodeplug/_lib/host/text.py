"""Turning the bytes of a user's file into text."""

import json


def encoding_of(head: bytes) -> str:
    """UTF-8, 16 or 32, with or without a byte order mark. For a stream, give four bytes or more."""
    return json.detect_encoding(head)


def decode(data: bytes, errors: str = "strict") -> str:
    """Raises UnicodeDecodeError, unless `errors` says otherwise."""
    return data.decode(encoding_of(data), errors)
