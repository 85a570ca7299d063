"""Request bodies in protobuf, written without the code that reads them."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def message(*fields):
    """Protobuf for (number, value) pairs."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += varint(number << 3 | 2) + varint(len(data)) + data
    return encoded


def field(data, *numbers):
    """The bytes at this path of field numbers."""
    for number in numbers:
        fields = UnknownFieldSet(Empty.FromString(data))
        data = next(each.data for each in fields if each.field_number == number)
    return data


def envelope(kind, raw):
    return b"k8s\0" + message((1, message((1, "resource.k8s.io/v1"), (2, kind))), (2, raw))
