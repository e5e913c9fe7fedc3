"""Linear layers and embedding tables in fewer bits."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from hemibit import _pickles, compat, fp8, fpx, hfp8, roofline, rowwise, sparse
from hemibit.checkpoint.model import load_, save
from hemibit.integrations.fbgemm import from_fbgemm
from hemibit.integrations.transformers import hook as _hook
from hemibit.kernels import limit_kernels
from hemibit.nn.collection import EmbeddingBagCollection
from hemibit.nn.embedding import Embedding, EmbeddingBag
from hemibit.nn.linear import Linear
from hemibit.nn.mlp import SquaredReLU, SquaredReLUMLP
from hemibit.nn.serialization import weight_from_codes
from hemibit.nn.weight import QuantizedWeight, quantize_weight
from hemibit.planning.plan import Plan
from hemibit.planning.planner import plan
from hemibit.quantize.convert import dequantize_, quantize_
from hemibit.quantize.report import Report
from hemibit.recipes import FP8, MX, NVFP4, BlockFP8, FPx, Int, Recipe, SixBit, SparseActivationFP8, SparseFP8
from hemibit.table_recipes import IntRows

__version__ = version("hemibit")

__all__ = [
    "FP8",
    "MX",
    "NVFP4",
    "BlockFP8",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "FPx",
    "Int",
    "IntRows",
    "Linear",
    "Plan",
    "QuantizedWeight",
    "Recipe",
    "Report",
    "SixBit",
    "SparseActivationFP8",
    "SparseFP8",
    "SquaredReLU",
    "SquaredReLUMLP",
    "compat",
    "dequantize_",
    "fp8",
    "fpx",
    "from_fbgemm",
    "hfp8",
    "limit_kernels",
    "load_",
    "plan",
    "quantize_",
    "quantize_weight",
    "roofline",
    "rowwise",
    "save",
    "sparse",
    "weight_from_codes",
]

_pickles.install()
_hook.install()

# HemibitConfig needs transformers, so it is imported on first use, and not by `from hemibit import *`.
if TYPE_CHECKING:
    from hemibit.integrations.transformers.quantizer import HemibitConfig as HemibitConfig
else:

    def __getattr__(name: str) -> Any:
        if name == "HemibitConfig":
            return _hook.integration().HemibitConfig
        raise AttributeError(f"module 'hemibit' has no attribute {name!r}")
