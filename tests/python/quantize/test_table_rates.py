"""The range search, and bit rates by pattern or to fit a size, in Python and in `hemibit table`."""

import itertools

import pytest
import torch
from reference import same_bits
from safetensors.torch import load_file, save_file
from torch import nn

import hemibit as hb
from hemibit import rowwise

SHAPES = {"loud": (60, 32), "quiet": (200, 32), "plain": (100, 16), "narrow": (50, 6), "odd": (10, 3)}
SPREADS = {"loud": 10, "quiet": 0.01}


def squared_errors(x, bits, **options):
    return rowwise.errors(x, rowwise.quantize(x, bits, **options), bits)[:, 0]


def model():
    torch.manual_seed(1)
    tables = {name: torch.randn(shape) * SPREADS.get(name, 1) for name, shape in SHAPES.items()}
    return nn.ModuleDict({name: nn.EmbeddingBag.from_pretrained(table) for name, table in tables.items()})


def rates_of(tables):
    return {name: bag.recipe.bits for name, bag in tables.items()}


@pytest.mark.parametrize("width", [8, 36, 128, 1000])
@pytest.mark.parametrize(("bits", "cut"), [(4, 0.1), (2, 0.3)])
def test_the_search_cuts_the_error_of_normal_rows(device, width, bits, cut):
    x = torch.randn(300, width, device=device)
    assert squared_errors(x, bits, range_search=True).sum() < (1 - cut) * squared_errors(x, bits).sum()


@pytest.mark.parametrize("bits", [4, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_search_makes_no_row_worse(bits, dtype):
    normal = torch.randn(40, 24)
    rows = [normal * 10.0**power + offset for power in range(-9, 5) for offset in (0, 30.3)]
    x = torch.cat([*rows, normal.sign(), normal**5 / 9, normal * 0, normal.sign() * 6e4]).to(dtype)
    plain, searched = squared_errors(x, bits), squared_errors(x, bits, range_search=True)
    assert (searched <= plain * (1 + 24 * 2.0**-23)).all()  # the search adds 24 squares in float32


def test_the_search_leaves_8_bits_and_bad_rows_alone():
    x = torch.randn(2, 3, 16)
    assert torch.equal(rowwise.quantize(x, 8, range_search=True), rowwise.quantize(x, 8))
    x[0, 1, 2], x[1, 0, 0] = torch.nan, -1e9
    out = torch.empty(2, 3, 12, dtype=torch.uint8)
    restored = rowwise.dequantize(rowwise.quantize(x, 4, range_search=True, out=out), 4)
    assert restored.isnan().any(-1).tolist() == [[False, True, False], [True, False, False]]
    first = rowwise.quantize(x, 4, range_search=True, scale_first=True)
    assert torch.equal(first.roll(-4, -1), out)
    with pytest.raises(ValueError, match=r"out must be torch\.uint8 \[2, 3, 12\]"):
        rowwise.quantize(x, 4, range_search=True, out=out[0])


def test_modules_take_the_search():
    tables = model()
    expected = rowwise.quantize(tables["plain"].weight, 4, range_search=True)
    copied = hb.EmbeddingBag.from_float(tables["plain"], "int4-rows", range_search=True)
    hb.quantize_(tables, {"*": "int8-rows", "p*": "int4-rows"}, range_search=True)
    assert torch.equal(copied.weight.rows, expected)
    assert torch.equal(tables["plain"].weight.rows, expected)


@pytest.mark.parametrize("max_bytes", [4780, 6000, 7777, 10_000, 13_609, 13_610])
def test_fitting_finds_the_least_error(max_bytes):
    def options(x):
        rates = [bits for bits in (8, 4, 2) if x.shape[1] * bits % 8 == 0]
        return [
            (len(x) * rowwise.row_bytes(x.shape[1], b), float(squared_errors(x, b).sum()), b) for b in rates
        ]

    tables = model()
    choices = itertools.product(*(options(bag.weight) for bag in tables.values()))
    fitting = [each for each in choices if sum(size for size, _, _ in each) <= max_bytes]
    best = min(fitting, key=lambda each: sum(error for _, error, _ in each))
    assert hb.quantize_(tables, "int8-rows", max_table_bytes=max_bytes).bytes_after <= max_bytes
    assert list(rates_of(tables).values()) == [bits for _, _, bits in best]


def test_fitting_keeps_to_the_recipes_and_to_what_a_rate_can_hold():
    tables = model()
    tables["quiet"].weight[3] = -1e6
    hb.quantize_(tables, {"*": "int8-rows", "loud": "int2-rows"}, max_table_bytes=11_000)
    assert (tables["loud"].recipe.bits, tables["quiet"].recipe.bits) == (2, 8)


def test_what_cannot_be_fitted_changes_nothing():
    tables = model()
    for size, words in (4379, "4380 bytes"), (-1, "number of bytes"), ("1GB", "number of bytes"):
        with pytest.raises(ValueError, match=words):
            hb.quantize_(tables, "int8-rows", max_table_bytes=size)
    with pytest.raises(ValueError, match="needs a table"):
        hb.quantize_(tables, "fp6", max_table_bytes=9999)
    assert not any(isinstance(bag, hb.EmbeddingBag) for bag in tables.values())
    with pytest.raises(ValueError, match="meta device"):
        hb.quantize_(tables.to("meta"), "int8-rows", max_table_bytes=9999)


@pytest.fixture
def files(tmp_path):
    save_file(model().state_dict(), tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors", tmp_path / "out.safetensors"


def test_the_command_takes_rates_by_pattern(files, run_json):
    report = run_json("table", *files, "--bits", "*o*=8", "--bits", 2, "--bits", "[ln]*=4")
    rates = {table["name"].removesuffix(".weight"): table["after"][3] for table in report["tables"]}
    assert rates == {"loud": "4", "quiet": "2", "plain": "2", "narrow": "4", "odd": "8"}


def test_the_command_writes_what_quantize_makes(files, run_json):
    run_json("table", *files, "--max-bytes", "7kB", "--range-search")
    hb.quantize_(expected := model(), "int8-rows", max_table_bytes=7000, range_search=True)
    hb.load_(loaded := model().to("meta"), files[1])
    assert set(rates_of(loaded).values()) == {8, 4, 2}
    assert load_file(files[1]).keys() == expected.state_dict().keys()
    assert all(map(same_bits, loaded.state_dict().values(), expected.state_dict().values()))


def test_the_command_refuses(files, run_json, refusal):
    assert "no table named 'Loud*'" in refusal("table", *files, "--bits", "Loud*=4")
    assert "8, 4, 2" in refusal("table", *files, "--bits", "loud*=3")
    assert "cannot fit" in refusal("table", *files, "--max-bytes", 100)
    assert not files[1].exists()
    run_json("table", *files)
    assert "for quantizing" in refusal("table", *reversed(files), "--range-search")
