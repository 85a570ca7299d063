"""A failed RPC, on either end."""

from grpc import StatusCode as Code

__all__ = ["Code", "RpcError"]


class RpcError(Exception):
    """Raised by a client when a call fails, and by a handler to fail it."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        """Worded as Go words it, because kubelets quote it in their own errors."""
        name = "Canceled" if self.code is Code.CANCELLED else self.code.name.title()
        return f"rpc error: code = {name.replace('_', '')} desc = {self.message}"
