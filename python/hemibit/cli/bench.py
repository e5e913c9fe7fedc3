"""`hemibit bench`: the list of suites."""

import typer

from hemibit.bench.bag import Bag
from hemibit.bench.collection import Tables
from hemibit.bench.compress import Compress
from hemibit.bench.decode import Decode
from hemibit.bench.driver import add_suite
from hemibit.bench.ffn import FFN
from hemibit.bench.fp8 import FP8
from hemibit.bench.fpx import FPx
from hemibit.bench.mixdim import MixDim
from hemibit.bench.models import Models
from hemibit.bench.peers import Peers
from hemibit.bench.rowwise import Rowwise
from hemibit.bench.serve import Serve
from hemibit.bench.sparse import Sparse

app = typer.Typer(
    help="Time hemibit beside PyTorch.",
    epilog="Example: hemibit bench fpx --outfile fpx.csv",
    rich_markup_mode=None,
)
for suite in (FPx, FP8, Compress, Sparse, FFN, Models, Peers, Decode, Serve, Rowwise, MixDim, Bag, Tables):
    add_suite(app, suite)
