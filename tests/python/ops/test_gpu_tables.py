"""Tables on a GPU: the CPU's bytes on every path, 64-bit offsets, streams and graphs."""

import itertools

import pytest
import torch
from reference import DTYPES, same_bits
from test_rowwise import every_codec

import hemibit as hb
from hemibit import rowwise
from hemibit.measure import timer

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120, method="thread")]

# From a thread a row to a block a row, in shared memory, and then too wide for it.
WIDTHS = [4, 16, 20, 48, 100, 128, 256, 500, 1024, 2048, 4096, 9000, 12_500, 70_000]


def need_gib(gib):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gib << 30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@every_codec
@pytest.mark.parametrize("values", [1 << 14, 1 << 22])  # the threads for a row depend on the table's size
def test_the_bytes_of_the_cpu(quantize, dequantize, values):
    per_byte = 8 // getattr(quantize, "keywords", {}).get("bits", 8)
    odd = [count * per_byte for count in (1, 17, 101, 4089)]
    for width, dtype in zip(WIDTHS + odd, itertools.cycle(DTYPES)):
        rows = values // width + 3
        x = (torch.randn(rows, width) * 10 ** torch.empty(rows, 1).uniform_(-8, 3)).to(dtype)
        q = quantize(x)
        assert same_bits(quantize(x.cuda()), q), width
        assert same_bits(dequantize(q.cuda(), dtype=dtype), dequantize(q, dtype=dtype)), width


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_the_sums_of_the_cpu(bits, mode, weighted):
    lengths = torch.randint(80, (500,))
    offsets, count = lengths.cumsum(0) - lengths, int(lengths.sum())
    for units in (1, 5, 16, 33, 128, 301):
        q = rowwise.quantize(torch.randn(1000, units * 8 // bits), bits)
        operands = {"q": q, "indices": torch.randint(1000, (count,)), "offsets": offsets}
        operands |= {"per_sample_weights": torch.randn(count)} if weighted else {}
        on_gpu = {name: tensor.cuda() for name, tensor in operands.items()}
        options = {"bits": bits, "mode": mode, "padding_idx": 7}
        assert same_bits(
            rowwise.embedding_bag(**on_gpu, **options), rowwise.embedding_bag(**operands, **options)
        )


@every_codec
def test_more_than_2_to_the_31_elements(quantize, dequantize):
    need_gib(20)
    x = torch.empty(2**26 + 1, 32, device="cuda").uniform_(-1, 1)
    rows = [0, 2**24, 2**25, 2**26 - 1, 2**26]
    expected = quantize(x[rows].cpu())
    q = quantize(x)
    assert same_bits(q[rows], expected)
    x.fill_(torch.nan)
    assert same_bits(dequantize(q, out=x)[rows], dequantize(expected))
    assert not any(part.isnan().any() for part in x.split(2**22))


def test_lookups_and_mixed_tables_beyond_4_gib():
    need_gib(16)
    q = torch.zeros(2**25 + 1, 136, dtype=torch.uint8, device="cuda")
    indices = torch.tensor([2**24, 2**25], dtype=torch.int32, device="cuda")
    q[indices] = rowwise.quantize(torch.randn(2, 128, device="cuda"), 8)
    expected = rowwise.dequantize(q[indices], 8)
    assert same_bits(rowwise.embedding(q, 8, indices), expected)
    assert same_bits(rowwise.embedding_bag(q, 8, indices[None]), expected[:1] + expected[1:])
    assert same_bits(rowwise.dequantize_mixed(q, [0, 136], torch.float16)[indices], expected.half())


@pytest.mark.parametrize("offsets", [[8, 48], [0, 7, 48], [0, 2**40, 48], [0, -24, 48], [0, 24, 40]])
def test_bad_mixed_offsets_give_nan(offsets):
    q = rowwise.quantize(torch.randn(600, 16, device="cuda"), 8).view(300, 48)
    assert rowwise.dequantize_mixed(q, torch.tensor(offsets, device="cuda")).isnan().all()


@pytest.mark.parametrize("family", ["portable", "hopper"])
@every_codec
def test_chained_calls_in_a_graph_wait_for_each_other(quantize, dequantize, family):
    """On Hopper each kernel starts before the last has ended, and reuses the memory that it read."""

    def chain(x, between):
        for _ in range(8):
            q = quantize(x)
            between()
            x = dequantize(q).view(-1, 192 - x.shape[1])  # other rows, so that each step changes the values
            between()
        return x

    x, results = torch.randn(20_000, 128, device="cuda"), []
    with hb.limit_kernels(cuda=family):
        graph = timer.capture(lambda: results.append(chain(x, lambda: None)), warm_up=lambda: quantize(x))
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert same_bits(results[0], chain(x, torch.cuda.synchronize))


def test_lookups_can_be_captured():
    x, indices = torch.randn(100, 64, device="cuda"), torch.randint(100, (9, 5), device="cuda")
    offsets, results = torch.tensor([0, 72], device="cuda"), []

    def look_up():
        q = rowwise.quantize(x, 8)
        return [
            rowwise.embedding(q, 8, indices),
            rowwise.embedding_bag(q, 8, indices),
            rowwise.dequantize_mixed(q, offsets),
            rowwise.errors(x, q, 8),
        ]

    graph = timer.capture(lambda: results.extend(look_up()), warm_up=look_up)
    for _ in range(3):
        x.normal_()
        indices.random_(100)
        graph.replay()
        assert all(map(torch.equal, results, look_up()))


def test_operands_on_another_device():
    q = rowwise.quantize(torch.randn(4, 8, device="cuda"), 8)
    with pytest.raises(RuntimeError, match="same device"):
        rowwise.embedding(q, 8, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="same device"):
        rowwise.dequantize(q, 8, out=torch.empty(4, 8))
    if torch.cuda.device_count() > 1:
        assert same_bits(rowwise.dequantize(q.to("cuda:1"), 8).cpu(), rowwise.dequantize(q, 8))
