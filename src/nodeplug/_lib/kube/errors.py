"""What can go wrong with the API server."""

from nodeplug.errors import NodeplugError

_FIXES = {
    0: "check that the API server is up and that this node can reach it",
    401: "check the credentials in the kubeconfig, or the pod's service account token",
    403: "grant this permission to the account in use; docs/dra.md lists what a driver needs",
    404: "check the name, and that the cluster serves this API",
    409: "the name is taken, or the object has changed: use another name, or read it again",
    422: "correct the field that the API server names",
}


class ApiError(NodeplugError):
    """A failed request. `status` is the HTTP status, or 0 if no answer came."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        request: str,
        reason: str = "",
        retry_after: float | None = None,
        fix: str = "",
    ) -> None:
        super().__init__(
            f"{request}: {message}" + (f" (HTTP {status})" if status else ""),
            fix or _FIXES.get(status, "if this lasts, see the API server's log"),
        )
        self.status = status
        self.message = message
        self.reason = reason
        self.retry_after = retry_after

    @property
    def passing(self) -> bool:
        """Whether the same request may well succeed a little later."""
        return self.status in (0, 401, 408, 429) or self.status >= 500


class DraUnavailable(NodeplugError):
    """The API server has no version of resource.k8s.io that we can use."""
