"""A user's training loop for processes that tests kill, freeze and cut off."""

import ctypes
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import ef21


def train(connection, *, width=16, events=None, **keywords):
    """Fit a linear map. `events` maps a round to what happens before its step; see `happen`."""
    torch.manual_seed(0)
    model = nn.Linear(width, width)
    keywords = {"uplink": "topk:10%", "downlink": "topk:20%", **connection, **keywords}
    try:
        with ef21.Optimizer(model, lr=0.05, **keywords) as optimizer:
            signal.signal(signal.SIGTERM, lambda *_: optimizer.stop())
            print("seated after round", optimizer.round)
            events = dict(events or {})
            while optimizer.round < optimizer.job.rounds:
                seed = 1000 * optimizer.round + connection["index"]
                inputs = torch.randn(8, width, generator=torch.Generator().manual_seed(seed))
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(inputs), inputs + connection["index"])
                loss.backward()
                # Under a deadline, a worker may not see every round.
                due = [key for key in events if isinstance(key, int) and key <= optimizer.round]
                for event in (*map(events.pop, due), events.get("always")):
                    if event:
                        happen(model, optimizer, *event)
                optimizer.step()
            if "end" in events:
                happen(model, optimizer, *events["end"])
                optimizer.log(finished=1)
    except ef21.Error as error:
        print("ef21:", error)
        sys.exit(error.exit_status)


def happen(model, optimizer, what, amount=None):
    if what == "gate":
        print("at the gate", amount)
        while not Path(amount).exists():
            time.sleep(0.005)
    elif what == "sleep":
        time.sleep(amount)
    elif what == "hold the GIL":
        began = time.monotonic()
        ctypes.PyDLL(None).sleep(amount)
        print(f"held the GIL for {time.monotonic() - began:.0f} s")
    elif what == "poison":
        model.weight.grad[0, 0] = amount
    elif what == "tamper":
        model.weight.data[0, 0] += 1
    elif what == "sleep unless":
        time.sleep(0 if Path(amount).exists() else 0.01)
    else:
        raise ValueError(f"{what} after round {optimizer.round}")


def train_with(connection, options):
    train(connection, **options)
