import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, on_each_rank
from recommenders import batch_for, collection, float_collection
from reference import same_bits
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

import hemibit as hb
from hemibit import parallel
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.parallel import TablewiseParallel
from hemibit.parallel.tables import place_tables

WHOLE = {"users": 0, "items": 1, "tags": 0, "ads": 1}
SPLIT = dict.fromkeys(WHOLE, "rows")


@pytest.fixture(scope="module")
def mesh():
    ranks = Ranks("cpu", 2)
    yield ranks
    ranks.close()


def pair(mesh, placement, modes=("sum", "mean", "sum", "mean")):
    """A collection, and a sharded one that started with the same tables on rank 0 alone."""
    torch.manual_seed(0)
    whole = collection(modes)
    torch.manual_seed(dist.get_rank())
    sharded = parallelize_module(collection(modes), mesh, TablewiseParallel(placement))
    torch.manual_seed(0)
    return whole, sharded


def assert_same_sums(actual, expected):
    # The order of at most nine float32 additions differs, of values below 10.
    torch.testing.assert_close(actual, expected, rtol=0, atol=9 * 90 * 2.0**-24)


def test_tables_are_spread_by_size():
    sizes = {"a": 30, "b": 500, "c": 40, "d": 60, "e": 25}
    assert place_tables(sizes, 2, {}) == {"a": 1, "b": "rows", "c": 1, "d": 0, "e": 0}
    assert place_tables(sizes, 2, {"b": 0, "e": "rows"}) == {"a": 1, "b": 0, "c": 1, "d": 1, "e": "rows"}
    for given, words in ({"z": 0}, "no table"), ({"a": 2}, "below 2"), ({"a": "columns"}, "or 'rows'"):
        with pytest.raises(ValueError, match=words):
            place_tables(sizes, 2, given)


@on_each_rank
def test_whole_tables_give_the_same_bits(mesh):
    whole, sharded = pair(mesh, WHOLE)
    assert [len(bag.weight) for bag in sharded] == [[50, 0, 9, 0], [0, 301, 0, 40]][dist.get_rank()]
    for bags, dtype in (0, torch.float32), (1, torch.float32), (40, torch.float32), (9, torch.bfloat16):
        indices, offsets = batch_for(whole, bags, dtype=torch.int32)
        assert same_bits(sharded.to(dtype)(indices, offsets), whole.to(dtype)(indices, offsets))


@on_each_rank
def test_split_tables_give_the_same_sums(mesh):
    whole, sharded = pair(mesh, SPLIT)
    assert [len(bag.weight) for bag in sharded] == [[25, 151, 5, 20], [25, 150, 4, 20]][dist.get_rank()]
    indices, offsets = batch_for(whole, 200)
    assert_same_sums(sharded(indices, lengths=offsets.diff()), whole(indices, offsets))
    whole, sharded = pair(mesh, SPLIT, ["sum"] * 4)
    weights = torch.rand(len(indices))
    assert_same_sums(sharded(indices, offsets, weights), whole(indices, offsets, weights))


@on_each_rank
def test_each_rank_reads_only_its_share(mesh, tmp_path):
    def model(tables):
        return nn.ModuleDict({"tables": tables, "top": nn.Linear(8, 8)})

    whole = model(collection())
    hb.save(whole, path := tmp_path / f"{dist.get_rank()}.safetensors")
    counts, read = [], StoredTensor.read

    def counting(stored, *index):
        tensor = read(stored, *index)
        counts.append(tensor.nbytes if stored.name.startswith("tables") and tensor.ndim > 1 else 0)
        return tensor

    loaded = model(float_collection()).to("meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredTensor, "read", counting)
        parallel.load_(loaded, path, mesh, {"tables": TablewiseParallel()})
    tables = loaded["tables"]
    assert tables.placement == {"users": 1, "items": "rows", "tags": 1, "ads": 0}
    assert sum(counts) == sum(bag.weight.nbytes for bag in tables) < 0.55 * path.stat().st_size
    assert torch.equal(loaded["top"].weight, whole["top"].weight)
    batch = batch_for(tables)
    assert_same_sums(tables(*batch), whole["tables"](*batch))


@on_each_rank
def test_every_rank_refuses_a_bad_batch(mesh):
    whole, sharded = pair(mesh, WHOLE)
    indices, offsets = torch.zeros(10, dtype=torch.int64), torch.arange(11)
    with pytest.raises(RuntimeError, match=r"table 'tags' \(feature 2\): index 9 at position 5"):
        sharded(indices.index_fill(0, torch.tensor(5), 9), offsets)
    with pytest.raises(RuntimeError, match=r"5 \* B \+ 1"):
        sharded(indices, offsets[:-1])
    with pytest.raises(RuntimeError, match=r"table 'items'.*need the mode sum"):
        sharded(indices, offsets, indices.float())
    assert same_bits(sharded(indices, offsets), whole(indices, offsets))


@on_each_rank
def test_a_shard_is_not_taken_for_a_table(mesh, tmp_path):
    whole, sharded = pair(mesh, SPLIT)
    with pytest.raises(RuntimeError, match="call its collection"):
        sharded["ads"](torch.tensor([[1]]))
    with pytest.raises(ValueError, match="one rank's shard"):
        hb.save(sharded, tmp_path / "shard.safetensors")
    with pytest.raises(TypeError, match="quantize a model before sharding"):
        parallelize_module(float_collection(), mesh, TablewiseParallel())
    state = {key: tensor.clone() for key, tensor in sharded.state_dict().items()}
    assert ["ads.rows_0_20.weight", "ads.rows_20_40.weight"][dist.get_rank()] in state
    sharded["ads"].reset_parameters()
    sharded.load_state_dict(state)
    batch = batch_for(whole)
    assert_same_sums(sharded(*batch), whole(*batch))
    with pytest.raises(RuntimeError, match="Missing key"):
        sharded.load_state_dict(whole.state_dict())
