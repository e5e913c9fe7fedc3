"""Every operation of the library behind one interface, so that each rule and each property test meets all.

`OPERATIONS[name](setting)` makes an `Operation`. A new operation needs a class and a line in one of the two
tables.
"""

from catalogue.codecs import CODECS
from catalogue.inputs import Operation, Setting
from catalogue.products import MATMULS, PRODUCTS

OPERATIONS = PRODUCTS | CODECS
# The other pairs of FP8 types share all but one instruction with these.
DISTINCT = [name for name in OPERATIONS if name not in MATMULS or "e5m2" not in name]

__all__ = ["CODECS", "DISTINCT", "OPERATIONS", "PRODUCTS", "Operation", "Setting"]
