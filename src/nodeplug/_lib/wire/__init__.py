"""The kubelet's gRPC APIs on Unix sockets. Only this package imports grpc."""
