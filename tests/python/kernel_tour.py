"""Launches every GPU kernel on small inputs, for scripts/sanitize_gpu.py. It checks no result.

kernel_tour.py plan FOLDER GROUP              finds a shape for each of a Hopper group's kernels
kernel_tour.py run FOLDER GROUP PART PARTS    launches a part of a group
kernel_tour.py census FOLDER GROUP            launches a group, and writes which kernels did and did not run

The group `hopper` is for a small card (HEMIBIT_CUDA_SMS), on which small inputs reach the wide tiles. Only a
whole card chooses those of `multicast`. All other kernels are in `portable`.
"""

import itertools
import json
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from catalogue import CODECS, DISTINCT, OPERATIONS, PRODUCTS, Setting
from catalogue.inputs import laid_out
from catalogue.products import BLOCKS, MATMULS
from catalogue.shapes import smallest_shapes, work
from reference import ALL_RECIPES, DTYPES, HALVES, TUNED, random_layer

import hemibit as hb
from hemibit.recipes import as_recipe

ops = torch.ops.hemibit

# One of each mainloop and epilogue runs under every schedule. The others differ from it only in their types.
UNDER_EVERY_SCHEDULE = [
    "linear-e3m2",
    "linear-fp6-a8",
    "matmul-dense-e4m3-e4m3-accurate",
    "matmul-weights-e4m3-e4m3-fast",
    "matmul-activations-e4m3-e4m3-fast",
    "mlp-fp8-sparse-act",
]
MOST_SPLIT_WORK = 6e9


def shapes_for(group):
    """Lists of an operation, a dtype, m, n and k."""
    if torch.cuda.get_device_capability() != (9, 0):
        return []
    fp8 = [*MATMULS, *BLOCKS, *(name for name in PRODUCTS if "fp6-a8" in name)]
    weight_only = [f"linear-{recipe}" for recipe in TUNED]
    shapes = []
    for name, dtype in [
        *itertools.product(weight_only, ["bfloat16", "float16"]),
        *((n, "bfloat16") for n in fp8),
    ]:
        seen = set()
        for kernels, shape in smallest_shapes(PRODUCTS[name], getattr(torch, dtype)).items():
            first, _, second = kernels.partition(" + ")
            if not first.startswith("sm90_") or ("multicast" in first) != (group == "multicast"):
                continue
            if name not in UNDER_EVERY_SCHEDULE or dtype != "bfloat16" or work(*shape) > MOST_SPLIT_WORK:
                first = re.sub("_splitk|_cluster|_helped", "", first)
            # A block's epilogue has another form before a product of sparse activations.
            if (kind := (first, "sparse_act" in second)) not in seen:
                seen.add(kind)
                shapes.append([name, dtype, *shape])
    return shapes


def operate(device, name, dtype, m, n, k):
    operation = OPERATIONS[name](Setting(n, k, device, dtype))
    operands = operation.operands(operation.tokens(m))
    operation.run(*operands)
    if name in CODECS:
        operation.run(*(laid_out(operand, offset=1) for operand in operands))


def handle_a_weight(device, recipe, dtype):
    layer = random_layer(70, 130, as_recipe(recipe, prune=True), device, dtype)
    rows = layer.weight.rows()
    for other in DTYPES:
        layer.dequantize(other)
        ops.dequantize(rows, layer.weight.scale, layer.recipe.format.id, 1, len(rows), 130, other)
    for cast in HALVES:
        with torch.autocast(device, cast):
            layer(torch.ones(5, 130, device=device))


def survey(device, dtype):
    x = torch.randn(5, 130, device=device, dtype=dtype)
    hb.sparse.dropped_share(x)
    hb.sparse.weight_from(*hb.fp8.quantize(hb.sparse.prune(x)))


def read_a_table(device, row_format, dtype):
    """The raw operators take more row formats than `hb.rowwise` does. One index is outside a GPU's table."""
    indices = torch.tensor([0, 4, 2, 5 if device == "cuda" else 1], device=device)
    x = torch.randn(5, 64, device=device, dtype=DTYPES[dtype])
    q = ops.quantize_table(x, row_format)
    ops.table_errors(x, q, row_format)
    restored = ops.dequantize_table(q, row_format, dtype)
    ops.dequantize_table_out(q, row_format, dtype, laid_out(restored, offset=1))
    for table in (q, laid_out(q, offset=1)):
        ops.embedding(table, row_format, indices, dtype)
        ops.embedding_bag(table, row_format, indices, indices[::2].contiguous(), dtype, None, True, False, -1)


def portable_stops(device):
    products = [name for name in DISTINCT if name in PRODUCTS]
    recipes = [*ALL_RECIPES, "fp8", "fp6-a8", "fp8-sparse"]
    kinds = {
        operate: [
            *((name, d, m, 1, k) for name in CODECS for d in DTYPES for m, k in ((70, 37), (5, 256))),
            *((name, torch.float32, 2, 1, k) for name in CODECS for k in (4096, 40_000)),
            *((name, torch.bfloat16, m, 50, 130) for name in products for m in (5, 70)),
            *(("mlp-fp8-sparse-act", dtype, 5, 70, 130) for dtype in DTYPES),
        ],
        handle_a_weight: itertools.product(recipes, HALVES),
        survey: [(dtype,) for dtype in DTYPES],
        read_a_table: itertools.product(range(0, 12, 2), range(len(DTYPES))),
    }
    return [
        partial(function, device, *arguments) for function, all_of in kinds.items() for arguments in all_of
    ]


def stops_of(folder, group):
    if group == "portable":
        return portable_stops("cuda")
    shapes = json.loads((folder / f"{group}-shapes.json").read_text())
    return [partial(operate, "cuda", name, getattr(torch, dtype), *shape) for name, dtype, *shape in shapes]


def plan(folder, group):
    (folder / f"{group}-shapes.json").write_text(json.dumps(shapes_for(group)))


def run(folder, group, part=0, parts=1):
    stops = stops_of(folder, group)
    # Neighbours share kernels, which a sanitizer then has to prepare in only one process.
    stops = stops[len(stops) * part // parts : len(stops) * (part + 1) // parts]
    start = time.perf_counter()
    with hb.limit_kernels(cuda="portable" if group == "portable" else "hopper"):
        for index, stop in enumerate(stops):
            print(
                f"{time.perf_counter() - start:.1f} s, {index + 1} of {len(stops)}:",
                *stop.args[1:],
                file=sys.stderr,
            )
            stop()
            torch.cuda.synchronize()


def census(folder, group):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(folder, group)
    launched = {torch._C._demangle(event.name) for event in profile.events()}
    (library,) = (path for path in torch.ops.loaded_libraries if "hemibit" in Path(path).name)
    usage = subprocess.check_output(["cuobjdump", "--dump-resource-usage", library], text=True)
    kernels = {name: torch._C._demangle(name) for name in re.findall(r"Function (\S*_kernel\S*):", usage)}
    record = {
        "launched": [name for name, readable in kernels.items() if readable in launched],
        "all": kernels,
    }
    (folder / f"{group}-census.json").write_text(json.dumps(record))


if __name__ == "__main__":
    _, command, folder, group, *part = sys.argv
    {"plan": plan, "run": run, "census": census}[command](Path(folder), group, *map(int, part))
