"""Tables and layers under torch.fx, torch.export and torch.compile, and bags of jagged tensors."""

import pickle

import pytest
import torch
from recommenders import batch_for, collection
from reference import same_bits
from torch import fx, nn

import hemibit as hb


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = collection()
        self.history, self.country = nn.EmbeddingBag(9, 8), nn.Embedding(9, 8)
        self.top = nn.Linear(sum(self.tables.feature_widths) + 8, 4)
        hb.quantize_(self, {"history": "int8-rows", "country": "int4-rows", "top": "fp6"})

    def forward(self, indices, lengths, ids):
        others = self.history(ids) + self.country(ids).sum(1)
        return self.top(torch.cat([self.tables(indices, lengths=lengths), others], 1))

    def example(self, bags, device="cpu"):
        indices, offsets = batch_for(self.tables, bags, device=device)
        return indices, offsets.diff().view(-1, bags), torch.randint(9, (bags, 1), device=device)


def test_fx_records_each_module_as_one_node():
    model = Recommender()
    traced, example = fx.symbolic_trace(model), model.example(5)
    called = {node.target for node in traced.graph.nodes if node.op == "call_module"}
    assert called == {"tables", "history", "country", "top"}
    assert traced.state_dict().keys() == model.state_dict().keys()
    assert same_bits(traced(*example), model(*example))
    assert same_bits(pickle.loads(pickle.dumps(traced))(*example), model(*example))


def test_fx_traces_a_module_alone():
    model = Recommender()
    calls = {
        model.tables: batch_for(model.tables),
        model.history: (torch.tensor([1, 2, 3]), torch.tensor([0, 2])),
        model.top: (torch.randn(2, model.top.in_features),),
    }
    for module, arguments in calls.items():
        assert same_bits(fx.symbolic_trace(module)(*arguments), module(*arguments))


def test_fx_keeps_a_hook_and_runs_it_once():
    model = Recommender()
    model.top.register_forward_hook(lambda module, inputs, y: y + 1)
    example = model.example(3)
    assert same_bits(fx.symbolic_trace(model)(*example), model(*example))


def test_fx_traces_a_fused_block_as_its_layers():
    block, x = hb.SquaredReLUMLP.from_float(nn.Linear(32, 64), nn.Linear(64, 32), "fp8"), torch.randn(3, 32)
    assert same_bits(fx.symbolic_trace(block)(x), block.down_proj(block.act_fn(block.up_proj(x))))


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_other_batches(device, strict):
    model = Recommender().to(device)
    free = torch.export.Dim.DYNAMIC
    shapes = {0: free}, {1: free}, {0: free}
    program = torch.export.export(model, model.example(4, device), dynamic_shapes=shapes, strict=strict)
    example = model.example(7, device)
    assert "hemibit.embedding_bags" in str(program.graph)
    assert same_bits(program.module()(*example), model(*example))


def test_compile_makes_one_graph(device):
    model = Recommender().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for bags in 4, 7:
        example = model.example(bags, device)
        assert same_bits(compiled(*example), model(*example))


@pytest.mark.gpu
def test_a_cuda_graph_of_a_collection_reads_new_indices():
    tables = collection().cuda()
    indices, offsets = batch_for(tables, device="cuda")
    tables(indices, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pooled = tables(indices, offsets)
    indices //= 2
    graph.replay()
    assert same_bits(pooled, tables(indices, offsets))


@pytest.mark.parametrize("last", [False, True])
def test_bags_take_jagged_tensors(device, last):
    table = torch.randn(9, 16, device=device)
    bag = hb.EmbeddingBag.from_pretrained(table, recipe="int4-rows", mode="sum", include_last_offset=last)
    values, offsets = (torch.tensor(each, device=device) for each in ([1, 2, 8, 3], [0, 3, 3, 4]))
    weights, starts = torch.randn(4, device=device), offsets if last else offsets[:-1]
    ids, jagged_weights = (torch.nested.nested_tensor_from_jagged(v, offsets) for v in (values, weights))
    assert same_bits(bag(ids), bag(values, starts))
    assert same_bits(bag(ids, per_sample_weights=jagged_weights), bag(values, starts, weights))

    with_gaps = torch.nested.nested_tensor_from_jagged(values, offsets, offsets.new_tensor([2, 0, 1]))
    assert same_bits(bag(with_gaps), bag(values[[0, 1, 3]], starts - (starts > 0).long()))
    with pytest.raises(ValueError, match="without offsets"):
        bag(ids, offsets)
    with pytest.raises(ValueError, match="must be a jagged tensor"):
        bag(ids, per_sample_weights=weights)


def test_embeddings_take_jagged_tensors(device):
    table = hb.Embedding.from_pretrained(torch.randn(9, 16, device=device), recipe="int4-rows")
    ids = torch.nested.nested_tensor([[1, 2], [3]], layout=torch.jagged, device=device)
    rows = table(ids)
    assert rows.shape == (*ids.shape, 16)
    assert same_bits(rows.values(), table(ids.values()))
