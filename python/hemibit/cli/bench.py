"""`hemibit bench`: the list of suites."""

import typer

from hemibit.cli import (
    bench_decode,
    bench_fp8,
    bench_fpx,
    bench_models,
    bench_peers,
    bench_sparse,
    bench_tables,
)

app = typer.Typer(
    help="Time hemibit beside PyTorch.",
    epilog="Example: hemibit bench fpx --outfile fpx.csv",
    rich_markup_mode=None,
)
app.command("fpx", epilog="Example: hemibit bench fpx --shapes 4096x4096 --tokens 1,16")(bench_fpx.command)
app.command("fp8", epilog="Example: hemibit bench fp8 --parts gemm --shapes 4096x4096")(bench_fp8.command)
app.command("compress", epilog="Example: hemibit bench compress --shapes 4096x8192")(
    bench_sparse.compress_command
)
app.command("sparse", epilog="Example: hemibit bench sparse --operands weights --tokens 16,512")(
    bench_sparse.sparse_command
)
app.command("ffn", epilog="Example: hemibit bench ffn --tokens 64,4096")(bench_sparse.ffn_command)
app.command("models", epilog="Example: hemibit bench models --models gpt2 --ways 1,2")(bench_models.command)
app.command("peers", epilog="Example: hemibit bench peers --peers humming --recipes fp6")(bench_peers.command)
app.command("decode", epilog="Example: hemibit bench decode --recipes fp6,e2m1")(bench_decode.command)
app.command("rowwise", epilog="Example: hemibit bench rowwise --codecs int8,int4 --shapes large")(
    bench_tables.rowwise_command
)
app.command("mixdim", epilog="Example: hemibit bench mixdim --num_tables 64")(bench_tables.mixdim_command)
app.command("bag", epilog="Example: hemibit bench bag --shapes 1000000x64 --bits 4")(bench_tables.bag_command)
