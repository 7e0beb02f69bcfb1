"""The CPU's inner loops, compiled by numba.

They take contiguous arrays, check no bounds and allocate nothing: callers pass the scratch space.
An empty `estimate` stands for zero, and an empty `gradient` for no momentum update.
"""
