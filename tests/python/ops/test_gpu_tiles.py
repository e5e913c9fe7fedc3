"""Forces every compiled Hopper kernel, under every kind of split, and checks its result."""

import re

import pytest
import torch
from catalogue import PRODUCTS, Setting
from reference import HALVES, TUNED, same_bits

import hemibit as hb

# A hang in a barrier never returns to Python, so the time limit must end the process.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120, method="thread")]

WIDTHS = [8, 16, 32, 64, 96, 128, 192, 256]
MODES = ["accurate", "fast", "invariant"]
K = 2_100  # 17 K blocks, the last one partial
# Rows of wgmma's A operand that allow each split, in units of the card's SMs. Whole tiles take two waves.
ROWS_PER_SM = {"": 70, "_splitk": 10, "_splitk_cluster": 10, "_splitk_helped": 90}

# With MODES, each entry of src/formats/instances.hpp: an operation that runs it, and its wgmma's A operand.
FP8_INSTANCES = [
    ("matmul-dense-e4m3-e4m3-{}", "dense"),
    ("mlp-fp8-{}", "dense"),
    ("linear-fp6-a8-{}", "fp6"),
    ("matmul-weights-e4m3-e4m3-{}", "sparse weights"),
    ("matmul-weights-e5m2-e4m3-{}", "sparse weights"),
    ("mlp-fp8-sparse-{}", "sparse weights"),
    ("matmul-activations-e4m3-e4m3-{}", "sparse input"),
]


@pytest.fixture(autouse=True)
def _hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    with hb.limit_kernels(cuda="hopper"):
        yield
    torch.ops.hemibit.force_hopper_tile("")


def compiled_tiles(operand, mode):
    """The tile shapes that `is_compiled` admits, each with the splits that it can have."""
    widths = [width for width in WIDTHS if width >= 32 or operand != "sparse input"]
    if mode == "invariant":
        return [(width, "", "") for width in widths if width not in (96, 192)]
    multicast = [] if operand in ("weight-only", "fp6") else [256]
    if (operand, mode) == ("sparse input", "fast"):
        multicast += [128, 192]
    return [(width, "", split) for width in widths for split in ROWS_PER_SM] + [
        (width, "_multicast", split) for width in multicast for split in ROWS_PER_SM if "cluster" not in split
    ]


def check_every_tile(name, dtype, operand, mode):
    sm_count = torch.cuda.get_device_properties(0).multi_processor_count
    operations = {}
    for width, multicast, split in compiled_tiles(operand, mode):
        rows = ROWS_PER_SM[split] * sm_count + 3
        columns = width - 1 if split == "_splitk_helped" else 2 * width - 1
        m, n = (rows, columns) if operand == "sparse input" else (columns, rows)
        if n not in operations:
            operations[n] = PRODUCTS[name](Setting(n, K, "cuda", dtype, True, "integers"))
        operation, tile = operations[n], f"128x{width}{multicast}{split}"
        torch.ops.hemibit.force_hopper_tile(tile)
        assert re.fullmatch(rf"sm90_\w+_{tile}(_fast)?(_srelu .*)?", operation.kernel_for(m))
        x = operation.tokens(m)
        outputs = operation(x)
        operation.check(x, outputs)
        assert same_bits(operation(x)[0], outputs[0]), tile


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("recipe", TUNED)
def test_every_weight_only_kernel(recipe, dtype):
    check_every_tile(f"linear-{recipe}", dtype, "weight-only", "accurate")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("pattern", "operand"), FP8_INSTANCES)
def test_every_fp8_kernel(pattern, operand, mode):
    name = pattern.format(mode)
    if name not in PRODUCTS:  # a recipe's default accumulation has no suffix
        name = name.removesuffix(f"-{mode}")
    check_every_tile(name, torch.float16 if mode == "fast" else torch.bfloat16, operand, mode)
