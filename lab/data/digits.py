"""The 1,797 handwritten digits of Alpaydin and Kaynak that scikit-learn bundles."""

from importlib.metadata import distribution

import numpy as np

from ef21.lab.data.rows import Dataset, Rows


def read_digits() -> Dataset:
    """A fifth of each class is held out, the same rows on every machine."""
    # Importing scikit-learn to read this one file would add a second to every start.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), delimiter=",", dtype=np.uint8)
    table = table[np.random.RandomState(0).permutation(len(table))]
    rows = Rows("the bundled digits", "table", table[:, :-1]).labelled(table[:, -1])
    held_out = np.zeros(len(rows), bool)
    held_out[np.argsort(table[:, -1], kind="stable")[::5]] = True
    return rows.take(~held_out), rows.take(held_out)
