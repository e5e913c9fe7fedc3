"""`hemibit bench compress`, `sparse` and `ffn`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated

import typer

from hemibit.bench import compress, ffn, sparse_gemm
from hemibit.cli import options
from hemibit.cli.options import as_count, as_matrix_shape, one_of, parse_list, parse_one
from hemibit.cli.output import (
    Column,
    figure,
    kernels_column,
    percent,
    print_table,
    print_text,
    progress_lines,
    ratio,
    verdict,
)
from hemibit.cli.suite import Suite, fail_if_wrong

_ACCUMULATIONS = ("accurate", "fast")


def compress_command(
    shapes: Annotated[
        str | None,
        typer.Option(
            metavar="RxK,RxK", help="Default: 2048, 4096 and 8192 rows of 8192 on a GPU, 2048x2048 on a CPU."
        ),
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time compressing FP8 to 2:4 beside a copy and cuSPARSELt."""
    suite = Suite.start("compress", device, as_json, outfile, profile)
    default = compress.SHAPES[suite.device.type]
    shape_list = default if shapes is None else parse_list("--shapes", shapes, as_matrix_shape)
    if profile:
        compress.profile(shape_list[0], suite.device)
        suite.report_profiled(f"compressor, {shape_list[0][0]}x{shape_list[0][1]}")
        return
    rows = compress.run(shape_list, suite.device, progress_lines())
    suite.report(rows, _print_compress)
    fail_if_wrong(rows)


def sparse_command(
    operands: Annotated[
        str, typer.Option(metavar="A,B", help="Which operand is 2:4: weights or activations.")
    ] = "weights,activations",
    shapes: Annotated[
        str | None, typer.Option(metavar="NxK,NxK", help="Default: 8192x8192 on a GPU, 2048x2048 on a CPU.")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="M,M", help="Default: 16,32 .. 4096 on a GPU, 1,16,256 on a CPU.")
    ] = None,
    accumulations: Annotated[str | None, typer.Option(metavar="A,B", help="Default: accurate,fast.")] = None,
    accurate: Annotated[bool, typer.Option("--accurate", help="Short for --accumulations accurate.")] = False,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time 2:4 FP8 products beside cuSPARSELt and dense FP8."""
    suite = Suite.start("sparse", device, as_json, outfile, profile)
    kind = suite.device.type
    if accurate and accumulations is not None:
        raise typer.BadParameter(
            "it is short for --accumulations accurate; give only one", param_hint="--accurate"
        )
    default = "accurate" if accurate else "accurate,fast"
    modes = parse_list(
        "--accumulations", default if accumulations is None else accumulations, one_of(_ACCUMULATIONS)
    )
    named = parse_list("--operands", operands, one_of(sparse_gemm.SIDES))
    sides = [side for side in sparse_gemm.SIDES if side in named]
    shape_list = (
        sparse_gemm.SHAPES[kind] if shapes is None else parse_list("--shapes", shapes, as_matrix_shape)
    )
    token_list = sparse_gemm.TOKENS[kind] if tokens is None else parse_list("--tokens", tokens, as_count)
    if profile:
        (n, k), m = shape_list[0], token_list[0]
        kernel = sparse_gemm.profile(sides[0], modes[0] == "fast", (n, k), m, suite.device)
        suite.report_profiled(f"sparse {sides[0]}, {modes[0]}, {n}x{k}, M = {m}, kernel {kernel}")
        return
    rows = list(sparse_gemm.run(sides, modes, shape_list, token_list, suite.device, progress_lines()))
    suite.report(rows, _print_sparse)
    fail_if_wrong(rows)


def ffn_command(
    variants: Annotated[
        str, typer.Option(metavar="A,B", help="hemibit's; PyTorch's are always timed.")
    ] = ",".join(ffn.RECIPES),
    sizes: Annotated[
        str | None,
        typer.Option(metavar="FEATURESxHIDDEN", help="Default: 8192x8192 on a GPU, 1024x1024 on a CPU."),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="M,M", help="Default: 64,128 .. 4096 on a GPU, 16,256 on a CPU.")
    ] = None,
    accumulations: Annotated[
        str, typer.Option(metavar="A,B", help="Of every FP8 variant.")
    ] = "accurate,fast",
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time the squared-ReLU feed-forward block beside PyTorch's."""
    suite = Suite.start("ffn", device, as_json, outfile, profile)
    kind = suite.device.type
    names = parse_list("--variants", variants, one_of(ffn.RECIPES))
    modes = parse_list("--accumulations", accumulations, one_of(_ACCUMULATIONS))
    shape = ffn.SIZES[kind] if sizes is None else parse_one("--sizes", sizes, as_matrix_shape)
    token_list = ffn.TOKENS[kind] if tokens is None else parse_list("--tokens", tokens, as_count)
    if profile:
        kernels = ffn.profile(names[0], modes[0] == "fast", shape, token_list[0], suite.device)
        suite.report_profiled(
            f"{names[0]} block, {modes[0]}, {shape[0]}x{shape[1]}, M = {token_list[0]}, kernels {kernels}"
        )
        return
    progress = progress_lines()
    rows = [row for mode in modes for row in ffn.run(names, mode, shape, token_list, suite.device, progress)]
    suite.report(rows, _print_ffn)
    fail_if_wrong(rows)


_COMPRESS: list[Column[compress.Row]] = [
    Column("shape", lambda row: f"{row.rows}x{row.cols}"),
    Column("copy", lambda row: figure(row.copy_us)),
    Column("hemibit", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: percent(row.hemibit_spread)),
    Column("GB/s", lambda row: figure(row.gb_per_s)),
    Column("share\nof copy", lambda row: percent(row.share_of_copy)),
    Column("eager\nhemibit", lambda row: figure(row.hemibit_wall_us)),
    Column("eager\ncuSPARSELt", lambda row: figure(row.cusparselt_wall_us)),
    Column("eager\ntorchao", lambda row: figure(row.torchao_wall_us)),
    Column("ok", lambda row: verdict(row.correct), words=True),
]
_SPARSE: list[Column[sparse_gemm.Row]] = [
    Column("M", lambda row: str(row.m)),
    Column("cuSPARSELt", lambda row: figure(row.cusparselt_us)),
    Column("hemibit", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: percent(row.hemibit_spread)),
    Column("speed-\nup", lambda row: ratio(row.speedup)),
    Column("over\ndense", lambda row: ratio(row.speedup_over_dense)),
    Column("error", lambda row: percent(row.error, 2)),
    Column("ok", lambda row: verdict(row.correct), words=True),
    Column("kernel", lambda row: row.kernel, words=True),
]
_FFN: list[Column[ffn.Row]] = [
    Column("variant", lambda row: row.variant, words=True),
    Column("time", lambda row: figure(row.us)),
    Column("spread", lambda row: percent(row.spread)),
    Column("speed-\nup", lambda row: ratio(row.speedup)),
    Column("over\nbf16", lambda row: ratio(row.speedup_over_bf16)),
    Column("error vs\nbf16", lambda row: percent(row.error_against_bf16, 1)),
    Column("ok", lambda row: "" if row.error is None else verdict(row.correct), words=True),
    kernels_column("kernels", lambda row: row.kernel or ""),
]


def _print_compress(rows: Sequence[compress.Row]) -> None:
    print_table("Compressing e4m3 to 2:4, unchecked", _COMPRESS, rows)
    print_text()
    print_text(
        "Times are medians in microseconds. The copy moves as many bytes: 1.625 for each element. "
        "A dash marks a library that is absent or refuses the case."
    )


def _print_sparse(rows: Sequence[sparse_gemm.Row]) -> None:
    for title, group in groupby(
        rows, lambda row: f"GEMM only, sparse {row.sparse}, {row.n}x{row.k}, {row.accumulation}"
    ):
        print_table(title, _SPARSE, group)
    print_text()
    print_text(
        "Times are medians in microseconds. cuSPARSELt runs the best algorithm of its search, without "
        "scales, and has no choice of accumulation; a dash marks a case that it refuses. over dense: beside "
        "the faster of hemibit's and PyTorch's dense FP8, in the same accumulation. Errors are relative to "
        "float64."
    )


def _print_ffn(rows: Sequence[ffn.Row]) -> None:
    for title, group in groupby(
        rows, lambda row: f"{row.features}x{row.hidden}, {row.m} tokens, {row.accumulation}"
    ):
        print_table(title, _FFN, group)
    print_text()
    print_text(
        f"Times are medians in microseconds, and the speed-up is over {ffn.BASELINE}: row-wise _scaled_mm "
        "after quantizers that are compiled on a GPU. Every FP8 variant accumulates as the title says. The "
        "weights are random, so sparsity costs far more error than in a model trained for it. ok: within "
        f"{ffn.TOLERANCE:.0%} of the documented arithmetic."
    )
