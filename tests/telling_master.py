"""A master that says how many threads each round has."""

import torch
from cluster import run_ef21

from ef21.server.core.rounds import Rounds


def telling_its_threads(*arguments):
    close = Rounds.close

    def telling(*given):
        print(f"a round on {torch.get_num_threads()} threads", flush=True)
        return close(*given)

    Rounds.close = telling
    run_ef21(*arguments)
