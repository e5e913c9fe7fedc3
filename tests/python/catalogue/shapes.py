"""Finds shapes that reach each Hopper tile and split, by asking the library which kernel it would run."""

import itertools

import torch

from catalogue.inputs import Setting

TOKENS = (7, 15, 31, 63, 95, 127, 191, 255, 287, 383, 511, 1030, 2047)
ROWS = (30, 60, 90, 120, 190, 250, 500, 1000, 2040, 2170, 4090, 8190, 17_000)
COLUMNS = (200, 1000, 4090, 8190, 16_380)


def work(m, n, k):
    return (m + 64) * (n + 64) * k


def smallest_shapes(make, dtype):
    """For each name that the product's `kernel_for` gives, the (m, n, k) of the least work, least first."""
    operation = make(Setting(1, 1, "cuda", dtype))
    named = []
    for n, k in itertools.product(ROWS, COLUMNS):
        if n * k <= 70_000_000:
            kernel_for = operation.kernels_at(n, k)
            named += [(work(m, n, k), (m, n, k), kernel_for(m)) for m in TOKENS]
    torch.cuda.empty_cache()
    found = {}
    for _, shape, name in sorted(named):
        found.setdefault(name, shape)
    return found
