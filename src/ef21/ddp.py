"""The communication hook for DistributedDataParallel, under its public name."""

from ef21.worker.ddp import Hook, register

__all__ = ["Hook", "register"]
