"""Rows and bags read straight from a packed table."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from reference import DTYPES, same_bits

from hemibit import rowwise

FORMATS = [
    {"bits": 8},
    {"bits": 8, "half_scales": True, "scale_first": True},
    {"bits": 4},
    {"bits": 2},
]
every_format = pytest.mark.parametrize("layout", FORMATS, ids=str)


def table(width, layout, device, rows=50):
    q = rowwise.quantize(torch.randn(rows, width, device=device), **layout)
    return q, rowwise.dequantize(q, **layout)


@every_format
def test_rows(layout, device):
    for width, dtype, index in itertools.product([4, 20, 128, 1028], DTYPES, [torch.int32, torch.int64]):
        q, dense = table(width, layout, device)
        indices = torch.randint(50, (40, 3), dtype=index, device=device).T
        for wanted in (indices, indices[0, 0], indices[:0]):
            assert same_bits(
                rowwise.embedding(q, indices=wanted, dtype=dtype, **layout), dense[wanted].to(dtype)
            )


@every_format
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_match_pytorch(layout, mode, weighted, device):
    lengths = torch.tensor([0, 3, 1, 0, 0, 70, 2, 33, 0])
    for width, last, padding in itertools.product([4, 20, 128, 300], [False, True], [None, 3, -1]):
        q, dense = table(width, layout, device, rows=7)
        indices = torch.randint(7, (109,), device=device, dtype=torch.int32 if last else torch.int64)
        offsets = F.pad(lengths.cumsum(0), (1, 0 if last else -1)).to(indices)
        weights = torch.randn(109, device=device) if weighted else None
        options = {"mode": mode, "include_last_offset": last, "padding_idx": padding}
        y = rowwise.embedding_bag(
            q, indices=indices, offsets=offsets, per_sample_weights=weights, **options, **layout
        )
        exact, size = (
            F.embedding_bag(
                indices, f(dense), offsets, per_sample_weights=f(weights) if weighted else None, **options
            )
            for f in (torch.Tensor.double, lambda tensor: tensor.double().abs())
        )
        # Each of at most 70 additions, and a mean's division, rounds by half a unit in the last place.
        assert ((y - exact).abs() <= 71 * 2**-24 * size).all()


@every_format
def test_a_bag_is_summed_in_order_and_rounded_once(layout, device):
    q, dense = table(24, layout, device)
    indices = torch.randint(50, (3000, 5), device=device)
    expected = sum(dense[column] for column in indices.T)
    for dtype in DTYPES:
        assert same_bits(rowwise.embedding_bag(q, indices=indices, dtype=dtype, **layout), expected.to(dtype))
    assert same_bits(rowwise.embedding_bag(q, indices=indices[:, :1], **layout), dense[indices[:, 0]])


def test_strided_operands_and_half_weights(device):
    q, _ = table(16, {"bits": 8}, device)
    indices, weights = torch.randint(25, (5, 8), device=device).T, torch.randn(5, 8, device=device).half().T
    expected = rowwise.embedding_bag(q[::2].clone(), 8, indices.contiguous(), None, "sum", weights.float())
    for view in (q[::2], q[::2].T.contiguous().T):
        assert same_bits(rowwise.embedding_bag(view, 8, indices, None, "sum", weights), expected)


def test_empty_operands(device):
    q, _ = table(16, {"bits": 4}, device)
    none, zeros = (torch.zeros(count, dtype=torch.int64, device=device) for count in (0, 3))
    assert rowwise.embedding_bag(q, 4, none, none).shape == (0, 16)
    assert rowwise.embedding_bag(q, 4, none, zeros[:1], include_last_offset=True).shape == (0, 16)
    assert same_bits(rowwise.embedding_bag(q[:0], 4, none, zeros, "mean"), torch.zeros(3, 16))
    assert same_bits(rowwise.embedding_bag(q, 4, none.view(3, 0)), torch.zeros(3, 16))


def test_compiled(device):
    def look_up(q, indices):
        return rowwise.embedding(q, 4, indices), rowwise.embedding_bag(
            q, 4, indices, mode="mean", padding_idx=-1
        )

    q, _ = table(16, {"bits": 4}, device)
    compiled = torch.compile(look_up, backend="aot_eager", fullgraph=True, dynamic=True)
    indices = torch.randint(50, (6, 4), device=device)
    assert all(map(same_bits, compiled(q, indices), look_up(q, indices)))


@pytest.mark.parametrize("index", [-1, 50, 2**32, -(2**63), 2**63 - 1])
def test_an_index_outside_the_table(index, device):
    q, dense = table(16, {"bits": 8}, device)
    indices = torch.tensor([[1], [index], [2]], device=device)
    for look_up in (rowwise.embedding, rowwise.embedding_bag):
        if device == "cpu":
            with pytest.raises(RuntimeError, match=f"index {index} at position 1 is outside a table of 50"):
                look_up(q, 8, indices)
        else:
            y = look_up(q, 8, indices).view(3, 16)
            assert y[1].isnan().all()
            assert same_bits(y[::2], dense[1:3])


@pytest.mark.parametrize(
    ("offsets", "spoiled"), [([1, 2], [0]), ([0, 3, 2], [1]), ([0, 5], [0, 1]), ([0, -1], [0, 1])]
)
def test_bad_offsets(offsets, spoiled, device):
    q, _ = table(16, {"bits": 8}, device)
    arguments = (q, 8, torch.arange(4, device=device), torch.tensor(offsets, device=device))
    if device == "cpu":
        with pytest.raises(RuntimeError, match="offsets must start at 0 and rise to at most"):
            rowwise.embedding_bag(*arguments)
    else:
        assert rowwise.embedding_bag(*arguments).isnan().all(1).nonzero().flatten().tolist() == spoiled


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mode": "max"}, "'sum' or 'mean'"),
        ({"offsets": None}, "need offsets"),
        ({"indices": torch.zeros(2, 2, dtype=torch.int64)}, "indices must have one dimension"),
        ({"indices": torch.zeros(4)}, "int32 or int64"),
        ({"offsets": torch.zeros(0, dtype=torch.int64), "include_last_offset": True}, "at least one element"),
        ({"per_sample_weights": torch.ones(3)}, "shape of the indices"),
        ({"per_sample_weights": torch.ones(4), "mode": "mean"}, "mode='sum'"),
        ({"per_sample_weights": torch.ones(4, requires_grad=True)}, "no gradient"),
        ({"padding_idx": 5}, "within a table of 5 rows"),
        ({"q": torch.zeros(5, 2, 16, dtype=torch.uint8)}, "two dimensions"),
        ({"q": torch.zeros(5, 16, dtype=torch.uint8, device="meta")}, "meta device"),
    ],
)
def test_refusals(change, words):
    q = rowwise.quantize(torch.randn(5, 8), 8)
    arguments = {"q": q, "bits": 8, "indices": torch.arange(4), "offsets": torch.tensor([0, 2])}
    with pytest.raises((RuntimeError, ValueError), match=words):
        rowwise.embedding_bag(**arguments | change)
