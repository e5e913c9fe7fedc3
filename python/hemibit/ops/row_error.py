"""What quantizing cost, from the native hemibit::RowError of each row."""

import math

from torch import Tensor


def relative_error(sums: Tensor) -> float:
    """|x - restored x| / |x|, from the rows' squared errors and squared norms, each summed."""
    squared_error, squared_norm = sums.tolist()
    return math.sqrt(squared_error / squared_norm) if squared_norm else 0.0
