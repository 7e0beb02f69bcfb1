"""Public sets by name, which scikit-learn fetches from OpenML and caches."""

import warnings
from dataclasses import replace
from http.client import HTTPException

import numpy as np

from ef21.common.errors import InputError
from ef21.lab.data.rows import Dataset, Rows, dense_rows
from ef21.lab.data.splits import hold_out_fifth

PREFIX = "openml:"


def read_openml(source: str) -> Dataset:
    """`openml:NAME`, `openml:NAME:VERSION` or `openml:ID`."""
    from scipy import sparse
    from sklearn.datasets import fetch_openml

    name, _, version = source.removeprefix(PREFIX).partition(":")
    if not name or not (version or "1").isdecimal():
        raise InputError(f"{source!r} is not openml:NAME, openml:NAME:VERSION or openml:ID")
    which = {"data_id": int(name)} if name.isdecimal() else {"name": name}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The other parser needs pandas.
            bunch = fetch_openml(
                **which,
                version=int(version) if version else "active",
                as_frame=False,
                parser="liac-arff",
                n_retries=1,
            )
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"cannot fetch {source}: {error}") from None
    if bunch.target is None:
        raise InputError(f"{source} names no label column")
    if sparse.issparse(bunch.data):
        rows = Rows(source, "sparse", bunch.data.astype(np.float32), uses_index_zero=True)
    else:
        rows = replace(dense_rows(source, bunch.data), columns=tuple(bunch.feature_names))
    return hold_out_fifth(rows.labelled(bunch.target))
