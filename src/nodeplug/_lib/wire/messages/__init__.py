"""Protobuf messages, generated from the .proto files beside them by `make generate`.

A package name never travels on the wire, so ours are private and cannot clash with another
library's copy of these APIs. The service names, which do travel, are in `wire.methods`.
"""
