"""The 1,797 handwritten digits of Alpaydin and Kaynak that scikit-learn bundles."""

from importlib.metadata import distribution

import numpy as np

from ef21.lab.data.rows import Dataset, Rows
from ef21.lab.data.splits import hold_out_fifth


def read_digits() -> Dataset:
    # Importing scikit-learn to read this one file would add a second to every start.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), delimiter=",", dtype=np.uint8)
    return hold_out_fifth(Rows("the bundled digits", "table", table[:, :-1]).labelled(table[:, -1]))
