"""Masters with a fault planted at an exact moment."""

import itertools
import os
import signal

from cluster import run_ef21

from ef21.common import tensor_files


def dies_in_third_checkpoint(*arguments):
    write, count = tensor_files.write_state, itertools.count(1)

    def write_half_and_die(path, record, tensors):
        write(path, record, tensors)
        if next(count) == 3:
            os.truncate(path, path.stat().st_size // 2)
            print("dying after round", int(tensors["history/index"][-1, 0]), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    tensor_files.write_state = write_half_and_die
    run_ef21(*arguments)
