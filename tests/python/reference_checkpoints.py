"""The checkpoints in tests/data, which other tools wrote and dequantized."""

import hashlib
from pathlib import Path

from safetensors import safe_open

FOLDER = Path(__file__).resolve().parents[1] / "data" / "checkpoints"
RECIPES = {
    "awq-gemm": "int4-g64-zp",
    "ct-fp8-block": "fp8-block",
    "ct-int4-actorder-group": "int4-g64-scattered",
    "ct-int4-channel": "int4",
    "ct-int4-g128": "int4-g128",
    "ct-int4-zp": "int4-g32-zp",
    "ct-mxfp4": "mxfp4",
    "ct-mxfp6": "mxfp6",
    "ct-mxfp8": "mxfp8",
    "ct-nvfp4": "nvfp4",
    "ct-w4afp8": "int4-g128-a8",
    "ct-w4afp8-packed": "int4-g128-a8",
    "ct-w8a8-int8": "int8",
    "fp8-block": "fp8-block",
    "fp8-block-e8m0": "fp8-block",
    "fp8-block-ragged": "fp8-block",
    "gptq-v1": "int4-g128",
    "gptq-v1-desc-act": "int4-g32-zp-scattered",
    "gptq-v2": "int4-g64-zp",
    "modelopt-nvfp4": "nvfp4",
}


def digest(weight):
    return hashlib.sha256((weight.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()


def digests(name):
    """The digest of each weight as its tool dequantizes it, by the layer's name."""
    with safe_open(FOLDER / name / "expected.safetensors", "pt") as file:
        return {key.removesuffix(".weight"): value for key, value in file.metadata().items()}
