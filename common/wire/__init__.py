"""Conversion between tensors and the protobuf messages of protos/ef21/v1."""
