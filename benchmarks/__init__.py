"""Measurements of ef21 and its peers. Run each from the repository's root with `python -m`."""
