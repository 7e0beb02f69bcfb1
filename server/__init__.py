"""The master: a pure coordinator inside a thin gRPC shell."""
