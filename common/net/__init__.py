"""Addresses, tokens, gRPC channels and sockets' byte counts."""
