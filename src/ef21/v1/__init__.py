"""Generated from protos/ef21/v1 by protos/generate."""
