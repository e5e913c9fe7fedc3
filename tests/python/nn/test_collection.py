import copy
import pickle

import pytest
import torch
from recommenders import FEATURES, RECIPES, bag_by_bag, batch_for, collection, float_collection
from reference import same_bits
from torch import nn

import hemibit as hb

SUMS = ("sum",) * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("bags", "longest"), [(0, 3), (1, 3), (5, 0), (33, 9), (300, 40)])
def test_results_are_those_of_the_bags(device, dtype, index_dtype, bags, longest):
    tables = collection().to(device, dtype)
    indices, offsets = batch_for(tables, bags, longest, device, index_dtype)
    pooled = tables(indices, offsets)
    assert (pooled.shape, pooled.dtype) == ((bags, 3 + 136 + 20 + 136 + 64), dtype)
    assert same_bits(pooled, bag_by_bag(tables, indices, offsets))
    assert same_bits(pooled, tables(indices, lengths=offsets.diff()))
    assert same_bits(pooled, tables(indices, lengths=offsets.diff().view(5, bags)))


def test_weights_strided_input_and_spare_indices(device):
    tables = collection(SUMS).to(device)
    indices, offsets = batch_for(tables, device=device)
    weights = torch.randn(len(indices), device=device).half()
    expected = bag_by_bag(tables, indices, offsets, weights)
    strided = (each.repeat_interleave(2)[::2] for each in (indices, offsets, weights))
    assert same_bits(tables(*strided), expected)
    padded = torch.cat([indices, indices.new_full((3,), -1)])
    assert same_bits(tables(padded, offsets, torch.cat([weights, weights[:3]])), expected)


def test_it_shares_its_bags(device):
    bags = [hb.EmbeddingBag.from_pretrained(torch.randn(9, 8, device=device), recipe="int4-rows")] * 2
    bags.append(hb.EmbeddingBag(5, 4, device=device))
    tables = hb.EmbeddingBagCollection(bags, features=[2, torch.tensor(0), "1"])
    assert (list(tables), tables[-1], tables["0"], len(tables)) == (bags, bags[2], bags[0], 3)
    assert (tables.feature_tables, tables.feature_widths) == (("2", "0", "1"), [4, 8, 8])
    assert "1" in tables
    batch = batch_for(tables, device=device)
    before = tables(*batch)
    bags[2].weight.copy_(torch.randn(5, 4))
    assert not same_bits(tables(*batch), before)
    assert same_bits(tables(*batch), bag_by_bag(tables, *batch))


def test_from_training_to_a_file_and_back(tmp_path):
    tables = float_collection()
    batch = batch_for(tables)
    dense = tables(*batch)
    assert same_bits(dense, bag_by_bag(tables, *batch))
    dense.sum().backward()
    assert all(bag.weight.grad.any() for bag in tables)

    hb.quantize_(tables, {"items": "int4-rows"})
    assert same_bits(tables(*batch), bag_by_bag(tables, *batch))
    hb.quantize_(tables, {name: recipe for name, recipe in RECIPES.items() if name != "items"})
    hb.save(tables, tmp_path / "tables.safetensors")
    hb.load_(loaded := float_collection().to("meta"), tmp_path / "tables.safetensors")
    assert list(loaded.state_dict())[:2] == ["users.weight", "users.weight_format"]
    for other in loaded, copy.deepcopy(tables), pickle.loads(pickle.dumps(tables)):
        assert same_bits(other(*batch), tables(*batch))
    hb.dequantize_(loaded)
    torch.testing.assert_close(loaded(*batch), tables(*batch))


@pytest.mark.parametrize("make", [collection, float_collection])
def test_bad_values_name_the_table(make):
    tables = make(SUMS)
    indices, offsets = torch.zeros(10, dtype=torch.int64), torch.arange(11)
    for value in 9, -1:
        with pytest.raises((RuntimeError, IndexError), match=r"table 'tags' \(feature 2\)"):
            tables(indices.index_fill(0, torch.tensor(5), value), offsets)
    for position, value, name in (0, 1, "users"), (8, 2, "items"), (10, 11, "ads"):
        with pytest.raises(RuntimeError, match=f"table '{name}'.*got {value} at position {position}"):
            tables(indices, offsets.index_fill(0, torch.tensor(position), value))
    with pytest.raises(RuntimeError, match=r"table 'users'.*got -1 at position 1"):
        tables(indices, lengths=torch.tensor([-1, 2, 1, 1, 1]))
    for count in 0, 10:
        with pytest.raises(RuntimeError, match=rf"must have 5 \* B \+ 1 elements.*got {count}"):
            tables(indices, offsets[:count])


@pytest.mark.gpu
def test_on_a_gpu_a_bad_index_spoils_only_its_bag():
    tables = collection().cuda()
    indices = torch.zeros(10, dtype=torch.int64, device="cuda")
    indices[5] = 9
    spoiled = tables(indices, torch.arange(11, device="cuda")).isnan().split(tables.feature_widths, 1)
    assert [part.any(1).tolist() for part in spoiled] == [[False, feature == 2] for feature in range(5)]


def test_bad_arguments(device):
    tables = collection().to(device)
    indices, offsets = batch_for(tables, device=device)
    for options in {}, {"offsets": offsets, "lengths": offsets.diff()}:
        with pytest.raises(TypeError, match="either"):
            tables(indices, **options)
    for lengths in offsets, offsets.diff().view(-1, 5):
        with pytest.raises(ValueError, match=r"\[5 \* B\] or \[5, B\]"):
            tables(indices, lengths=lengths)
    with pytest.raises(TypeError, match="int32 or int64"):
        tables(indices, lengths=offsets.diff().float())
    with pytest.raises(RuntimeError, match=r"table 'items'.*need the mode sum"):
        tables(indices, offsets, indices.float())
    with pytest.raises(RuntimeError, match="int32 or int64"):
        tables(indices.float(), offsets)
    tables["ads"].half()
    with pytest.raises(TypeError, match=r"table 'ads' gives torch\.float16"):
        tables(indices, offsets)


def test_bad_collections():
    with pytest.raises(TypeError, match="table 0 must be an EmbeddingBag"):
        hb.EmbeddingBagCollection([nn.Embedding(3, 4)])
    with pytest.raises(ValueError, match="at least one"):
        hb.EmbeddingBagCollection([])
    for features in FEATURES, [1]:
        with pytest.raises(KeyError, match="no table"):
            hb.EmbeddingBagCollection(nn.ModuleDict({"users": nn.EmbeddingBag(3, 4)}), features)
