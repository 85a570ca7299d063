"""A private API server on loopback: our own (`embedded`), or a real kube-apiserver (`real`).

In the embedded one a request goes from `http` through `router` to `registry`. On the way `codec`
gives its body the shape that `schema` describes, and `validation` judges it. It writes only to its
directory. Its validation shares no limit with the SDK, which it judges.
"""

from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object
from nodeplug.kubelet.apiserver.base import ApiServer, Change
from nodeplug.kubelet.apiserver.embedded import EmbeddedApiServer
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
