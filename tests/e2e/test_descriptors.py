"""Our .proto files against the descriptors that are compiled into a real kubelet."""

import contextlib
import re
import zlib
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError

from nodeplug._lib.wire import methods
from tools.cluster import programs_of

# Newer than the newest kubelet that the tests run.
NEWER_FIELDS = {
    "ClaimResource.share_id",
    "Device.share_id",
    "DeviceHealth.health_check_timeout_seconds",
    "DeviceHealth.message",
}
NEWER_SERVICES = {"v1.DRAResourceHealth"}

PLAIN_START = re.compile(rb"\n[\x05-\x7f]staging/[\w./-]{0,120}api\.proto\x12")
PLAIN_END = b"b\x06proto3"
GZIP_START = re.compile(
    rb"\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\xff"
)  # as gogo/protobuf embeds them


def embedded_files(binary):
    for match in PLAIN_START.finditer(binary):
        yield binary[match.start() : binary.index(PLAIN_END, match.end()) + len(PLAIN_END)]
    for match in GZIP_START.finditer(binary):
        with contextlib.suppress(zlib.error):
            yield zlib.decompressobj(31).decompress(binary[match.start() : match.start() + 2**17])


def our_methods():
    for value in vars(methods).values():
        for method in value.values() if isinstance(value, dict) else [value]:
            if isinstance(method, methods.Method) and method.service not in NEWER_SERVICES:
                yield method


@pytest.fixture(scope="module")
def services():
    """Each service of the kubelet binary by its full name, with the file that defines it."""
    binary = Path(programs_of("1.34"), "kubelet").read_bytes()
    found = {}
    for data in embedded_files(binary):
        with contextlib.suppress(DecodeError):
            file = FileDescriptorProto.FromString(data)
            found |= {f"{file.package}.{s.name}": (file, s) for s in file.service}
    return found


def assert_same_message(ours, file, type_name, whole):
    theirs = find(file, type_name)
    declared = DescriptorProto()
    ours.CopyToProto(declared)
    assert declared.name == theirs.name
    their_fields = {field.number: field for field in theirs.field}
    for field in declared.field:
        if f"{ours.name}.{field.name}" in NEWER_FIELDS:
            assert field.number not in their_fields
            continue
        other = their_fields.pop(field.number)
        assert (field.name, field.type, field.label) == (other.name, other.type, other.label)
        described = ours.fields_by_number[field.number]
        if described.message_type:
            assert_same_message(described.message_type, file, other.type_name, whole)
        if described.enum_type:
            values = {value.name: value.number for value in find(file, other.type_name).value}
            assert {value.name: value.number for value in described.enum_type.values} == values
    assert not (whole and their_fields), f"{ours.name} lacks {their_fields}"


def find(file, type_name):
    candidates = [*file.message_type, *file.enum_type]
    for name in type_name.removeprefix(f".{file.package}.").split("."):
        [found] = [candidate for candidate in candidates if candidate.name == name]
        candidates = getattr(found, "nested_type", [])
    return found


@pytest.mark.parametrize("method", list(our_methods()), ids=lambda method: method.path)
def test_method_agrees_field_by_field(services, method):
    file, service = services[method.service]
    [theirs] = [m for m in service.method if m.name == method.name]
    assert theirs.server_streaming == isinstance(method, methods.Stream)
    assert not theirs.client_streaming
    # Of the pod resources and runtime APIs we declare only the fields that we read.
    whole = not method.service.startswith(("v1.PodResources", "runtime."))
    assert_same_message(method.request.DESCRIPTOR, file, theirs.input_type, whole)
    assert_same_message(method.response.DESCRIPTOR, file, theirs.output_type, whole)
