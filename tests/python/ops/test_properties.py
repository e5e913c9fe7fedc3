"""Seeded cases over shapes, layouts, dtypes and values, on every family of kernels.

HEMIBIT_CASES sets the number of cases on each backend, and the summary counts those that passed. Case N is
the same whatever that number is, and a failure names it; HEMIBIT_SEED=N runs it alone.
"""

import math
import os
import random
from dataclasses import dataclass

import pytest
import torch
from catalogue import CODECS, OPERATIONS, PRODUCTS, Setting
from catalogue.inputs import LAYOUTS, laid_out
from catalogue.products import BLOCKS, LAYERS, MATMULS, WEIGHT_ONLY, tolerance
from reference import DTYPES, HALVES

pytestmark = pytest.mark.timeout(120, method="thread")

SHARES = 28
ONE_SEED = os.environ.get("HEMIBIT_SEED")
SEEDS = [int(ONE_SEED)] if ONE_SEED else range(int(os.environ.get("HEMIBIT_CASES") or 560))
FAMILIES = [
    [f"linear-{recipe}" for recipe in WEIGHT_ONLY],
    *map(list, (LAYERS, BLOCKS, MATMULS, CODECS, CODECS)),
]
TILE_WIDTHS = [8, 16, 32, 64, 96, 128, 192, 256]
MOST_TOKENS = 1100


@dataclass(frozen=True)
class Case:
    seed: int
    name: str
    m: int
    setting: Setting
    layouts: list[dict]
    """Of the operands, in order."""
    bad_rows: list[int]


def near_a_multiple(rng, unit, most):
    """A size in 1..most: a third of the time, within one of a multiple of `unit`."""
    multiple = unit * round((most / unit) ** rng.random())
    remainder = rng.choice([-1, 0, 1]) if rng.random() < 0.3 else -rng.randrange(unit)
    return max(1, min(most, multiple + remainder))


def shape_of(rng, name, device):
    width = rng.choice(TILE_WIDTHS)
    m = near_a_multiple(rng, width, rng.choice([width + 1, MOST_TOKENS]))
    m = rng.randint(1, MOST_TOKENS) if rng.random() < 0.25 else m
    if name in CODECS:
        k = near_a_multiple(rng, rng.choice([4, 16, 128]), rng.choice([128, 128, 2000, 20_000]))
        return max(1, min(m, 60_000 // k)), 1, k
    # Small; deep enough that K is split; and with so many tiles that they are wide, or run in waves.
    most_n, most_k = rng.choice([(300, 300), (600, 1200), (1200, 12_000), (20_000, 600), (9000, 6000)])
    n, k = near_a_multiple(rng, 128, most_n), near_a_multiple(rng, rng.choice([16, 128]), most_k)
    if most_n > 1000 and device == "cuda":
        n, k = (size if rng.random() < 0.3 else most - size + 1 for size, most in ((n, most_n), (k, most_k)))
    if device == "cpu":  # which has no such tiles, and takes longer
        n = max(1, min(n, 200_000 // k, 400 if name in BLOCKS else n))
        m = max(1, min(m, 10_000_000 // (n * k), 100_000 // max(n, k)))
    return m, n, k


def case_of(seed, device):
    rng = random.Random(seed)
    name = rng.choice(rng.choice(FAMILIES))
    m, n, k = shape_of(rng, name, device)
    dtype = rng.choice(DTYPES + 2 * HALVES * (name in PRODUCTS))  # float32 never reaches Hopper's kernels
    setting = Setting(n, k, device, dtype, rng.random() < 0.7, rng.choice(["normal", "rough", "integers"]))
    layouts = [rng.choice([{}, {}, {}, *LAYOUTS]) for _ in range(5)]
    bad_rows = rng.sample(range(m), min(m - 1, rng.choice([0, 0, 1, 3])))
    return Case(seed, name, m, setting, layouts, bad_rows)


def check(case):
    """Returns the kernels that a product ran."""
    torch.manual_seed(case.seed)
    operation = OPERATIONS[case.name](case.setting)
    x = operation.tokens(case.m)
    for row in case.bad_rows:
        x[row, ::3] = -math.inf
        x[row, row % operation.k] = math.nan if row % 2 else math.inf
    operands = zip(operation.operands(x), case.layouts, strict=False)
    outputs = operation.run(*(laid_out(operand, **layout) for operand, layout in operands))
    good_rows = [row for row in range(case.m) if row not in case.bad_rows]
    operation.check(x, outputs, torch.tensor(good_rows, device=x.device) if case.bad_rows else slice(None))
    return operation.kernel_for(case.m).split(" + ") if case.name in PRODUCTS else []


@pytest.mark.parametrize("share", range(min(SHARES, len(SEEDS))))
def test_seeded_cases(backend, share, request):
    failures, kernels = [], set()
    for seed in SEEDS[share::SHARES]:
        case = case_of(seed, backend)
        try:
            kernels.update(check(case))
        except AssertionError as error:
            failures.append(f"{case}: {error}")
        except Exception as error:
            error.add_note(f"in {case}")
            raise
        if case.setting.n * max(case.m, case.setting.k) > 10_000_000:
            torch.cuda.empty_cache()  # other processes may share the GPU
    family = request.node.callspec.params["backend"]
    passed = len(SEEDS[share::SHARES]) - len(failures)
    request.node.user_properties.append(("seeded cases", (family, passed, sorted(kernels))))
    assert not failures, "\n".join(failures[:5])


def test_the_cases_meet_every_operation_and_every_remainder_of_each_tile():
    cases = [case_of(seed, "cuda") for seed in range(6000)]
    assert {case.name for case in cases} == set(OPERATIONS)
    products = [case for case in cases if case.name in PRODUCTS]
    for width in TILE_WIDTHS:
        assert {case.m % width for case in products} == set(range(width))
    assert {case.setting.n % 128 for case in products} == set(range(128))
    assert {case.setting.k % 128 for case in products} == set(range(128))


@pytest.mark.parametrize("values", ["normal", "integers"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_check_notices_one_wrong_element(name, values):
    operation = OPERATIONS[name](Setting(20, 40, values=values))
    x = operation.tokens(5)
    outputs = operation(x)
    operation.check(x, outputs)
    spoiled = outputs[0].view(torch.uint8) if name in CODECS else outputs[0].view(torch.int16)
    spoiled.view(-1)[outputs[0].float().abs().argmax()] ^= 1 if name in CODECS else 2  # two units of bfloat16
    with pytest.raises(AssertionError):
        operation.check(x, outputs)


@pytest.mark.parametrize("kernel", ["sm90_fp8_128x256_fast", "sm90_fp8_128x8", "cuda_panels_cublas"])
def test_the_widest_tolerances_notice_a_missing_step(kernel):
    x, w = torch.randn(2, 16, 8192, dtype=torch.float64)
    bound = tolerance(x, w, 0, x @ w.T, torch.bfloat16, kernel)
    assert ((x[:, :128] @ w[:, :128].T).abs() > bound).double().mean() > 0.1
