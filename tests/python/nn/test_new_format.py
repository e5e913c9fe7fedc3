"""A new kind of format needs only a recipe: the general kernels make it right on every device."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from reference import assert_product, code_values, random_layer, same_bits

import hemibit as hb
from hemibit.ops.formats import Format


@dataclass(frozen=True)
class Blocks(hb.FPx):
    rows: int = 1
    columns: int = 32

    @property
    def format(self):
        return Format(self.ebits, self.mbits, scale_rows=self.rows, scale_columns=self.columns)


RECIPES = [Blocks(2, 1), Blocks(3, 2, 16, 24), Blocks(4, 3, 0, 0)]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.format.name)
def test_each_block_is_rounded_to_its_own_scale(device, recipe):
    w = torch.randn(37, 100) * torch.logspace(-2, 2, 100)
    values = code_values(recipe.ebits, recipe.mbits).float()
    expected = torch.empty_like(w)
    for rows, out_rows in zip(*(t.split(recipe.rows or 37) for t in (w, expected)), strict=True):
        for block, out in zip(*(t.split(recipe.columns or 100, 1) for t in (rows, out_rows)), strict=True):
            scale = block.abs().max() / values.max()
            out.copy_(values[(block[..., None] / scale - values).abs().argmin(-1)] * scale)
    assert torch.equal(hb.quantize_weight(w.to(device), recipe).dequantize().cpu(), expected)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.format.name)
def test_it_multiplies_compiles_moves_and_is_stored(device, recipe):
    layer = random_layer(37, 100, recipe, dtype=torch.float16).to(device)
    loaded = hb.Linear(100, 37, device=device, dtype=torch.float16, recipe=recipe)
    loaded.load_state_dict(layer.state_dict())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for m in (3, 70):
        x = torch.randn(m, 100, device=device, dtype=torch.float16)
        assert_product(layer(x), x, layer)
        for same in (loaded, compiled, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert same_bits(same(x), layer(x))
    layer.weight.copy_(values := torch.randn_like(layer.weight))
    assert torch.equal(layer.weight, hb.quantize_weight(values, recipe))
    with pytest.raises(RuntimeError, match=r"the stored weight is .* in blocks of"):
        random_layer(37, 100, hb.FPx(recipe.ebits, recipe.mbits)).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("name", ["fp6", "e1m1", "e5m2", "fp8", "fp8-sparse"])
def test_python_and_the_native_code_agree_on_a_formats_sizes(name):
    number_format = hb.Linear(0, 0, recipe=name).recipe.format
    assert Format.from_id(number_format.id) == number_format
    for k in range(20):
        assert number_format.row_bytes(k) == torch.ops.hemibit.packed_bytes(number_format.id, 1, 1, k)
    ones = torch.ones(1, 4) * torch.tensor([1.0, 1, 0, 0])
    assert hb.quantize_weight(ones, name).scale.item() == pytest.approx(1 / number_format.largest_code)
