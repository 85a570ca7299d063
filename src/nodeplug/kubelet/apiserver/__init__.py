"""A private API server for plugins under test: embedded, or a real kube-apiserver."""

from nodeplug.kube.errors import ApiError
from nodeplug.kubelet.apiserver.base import ApiServer, Change
from nodeplug.kubelet.apiserver.embedded import EmbeddedApiServer
from nodeplug.kubelet.apiserver.kinds import Object
from nodeplug.kubelet.apiserver.real import RealApiServer
from nodeplug.kubelet.apiserver.router import LoggedRequest

__all__ = [
    "ApiError",
    "ApiServer",
    "Change",
    "EmbeddedApiServer",
    "LoggedRequest",
    "Object",
    "RealApiServer",
]
