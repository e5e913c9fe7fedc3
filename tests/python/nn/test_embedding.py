"""Quantized tables as modules: converting, looking up, moving, copying, saving and compiling."""

import copy
import io
from pathlib import Path

import pytest
import torch
import transformers
from reference import DTYPES, same_bits
from safetensors.torch import load_file, save_file
from torch import nn

import hemibit as hb
from hemibit import rowwise
from hemibit.nn.embedding import Embedding, EmbeddingBag
from hemibit.quantize.convert import prepare_, recipes_of
from hemibit.table_recipes import IntRows, as_any_recipe

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECIPES = ["int8-rows", "int4-rows", "int2-rows"]
PREPACK = {"int8-rows": "byte", "int4-rows": "4bit", "int2-rows": "2bit"}


def random_table(recipe="int4-rows", kind=Embedding, device="cpu", **options):
    return kind.from_pretrained(torch.randn(30, 12, device=device), recipe=recipe, **options)


def recommender():
    return nn.ModuleDict(
        {"goods": nn.EmbeddingBag(30, 12, mode="sum"), "users": nn.Embedding(20, 8), "top": nn.Linear(20, 4)}
    )


def reasons(report):
    return {entry.name: entry.reason for entry in report.skipped}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_embedding_changes_in_place(device, recipe, dtype):
    module = nn.Embedding(50, 24, padding_idx=3, device=device, dtype=dtype)
    dense = module.weight.detach().float().cpu()
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    (entry,) = hb.quantize_(module, recipe).converted
    assert type(module) is Embedding
    assert repr(module) == f"Embedding(50, 24, padding_idx=3, recipe={recipe})"

    packed = getattr(torch.ops.quantized, f"embedding_bag_{PREPACK[recipe]}_prepack")(dense)
    restored = getattr(torch.ops.quantized, f"embedding_bag_{PREPACK[recipe]}_unpack")(packed)
    ids = torch.tensor([[3, 49, 0], [7, 7, 1]])
    assert same_bits(module.state_dict()["weight"].cpu(), packed)
    assert same_bits(module(ids.to(device)).cpu(), restored[ids].to(dtype))
    assert not module(torch.tensor(3, device=device)).any()
    assert calls == [1, 1]
    assert (entry.recipe, entry.shape, entry.bytes_after) == (recipe, (50, 24), packed.nbytes)
    assert entry.error == pytest.approx(float((restored - dense).norm() / dense.norm()), rel=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "sum"},
        {"padding_idx": -2},
        {"mode": "sum", "include_last_offset": True, "padding_idx": 0},
    ],
)
def test_a_bag_keeps_its_options(device, recipe, options):
    dense = nn.EmbeddingBag(6, 12, device=device, **options).eval()
    copied = EmbeddingBag.from_float(dense, recipe)
    converted = copy.deepcopy(dense)
    hb.quantize_(converted, recipe)
    assert not copied.training
    dense.weight.data = copied.dequantize()

    ids = torch.arange(12, device=device) % 6
    offsets = torch.tensor([0, 5, 5, 12], device=device)
    weights = torch.rand(12, device=device) if dense.mode == "sum" else None
    square = (ids.view(3, 4), None, None if weights is None else weights.view(3, 4))
    for arguments in ((ids, offsets, weights), square):
        torch.testing.assert_close(copied(*arguments), dense(*arguments))
        assert same_bits(converted(*arguments), copied(*arguments))


def test_each_recipe_converts_its_own_kind():
    model = recommender()
    assert "int8-rows" in reasons(hb.quantize_(copy.deepcopy(model), "fp6"))["goods"]
    report = hb.quantize_(model, IntRows(4))
    assert [entry.name for entry in report.converted] == ["goods", "users"]
    assert reasons(report) == {"top": "not an embedding table (Linear)"}
    assert reasons(hb.quantize_(model, "fp6")) == {"goods": "already int4-rows", "users": "already int4-rows"}


def test_a_mixed_mapping_is_made_again_from_its_names():
    recipes = {"goods": "int2-rows", "users": "int8-rows", "top": "fp6"}
    source, target = recommender(), recommender()
    hb.quantize_(source, recipes)
    assert recipes_of(source) == {name: as_any_recipe(recipe) for name, recipe in recipes.items()}
    prepare_(target, {name: recipe.name for name, recipe in recipes_of(source).items()})
    target.load_state_dict(source.state_dict())
    assert all(same_bits(target[name].dequantize(), source[name].dequantize()) for name in recipes)


@pytest.mark.parametrize(
    ("recipes", "words"),
    [
        ({"users": "int8-rows", "goods": "fp6"}, "'goods': an embedding table"),
        ({"users": "int8-rows", "top": "int8-rows"}, "'top': not an embedding table"),
        ("int3-rows", "embedding tables take int8-rows, int4-rows, int2-rows"),
    ],
)
def test_a_recipe_of_the_wrong_kind_changes_nothing(recipes, words):
    model = recommender()
    with pytest.raises(ValueError, match=words):
        hb.quantize_(model, recipes)
    assert recipes_of(model) == {}


def test_tables_that_would_compute_something_else_are_left_alone():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 2

    model = nn.ModuleDict(
        {
            "normed": nn.Embedding(8, 8, max_norm=1),
            "max": nn.EmbeddingBag(8, 8, mode="max"),
            "scaled": Scaled(8, 8),
        }
    )
    found = reasons(hb.quantize_(model, "int8-rows"))
    assert "max_norm" in found["normed"]
    assert "not 'max'" in found["max"]
    assert "Scaled" in found["scaled"]
    for kind, name in ((Embedding, "normed"), (EmbeddingBag, "max")):
        with pytest.raises(ValueError, match=found[name]):
            kind.from_float(model[name], "int8-rows")
    with pytest.raises(TypeError, match=r"expected an nn\.EmbeddingBag, got Scaled"):
        EmbeddingBag.from_float(model["scaled"], "int8-rows")


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model(tied):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
    config = transformers.AutoConfig.for_model("gpt2", tie_word_embeddings=tied, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference = copy.deepcopy(model)
    names = [entry.name for entry in hb.quantize_(model, "int4-rows").converted]
    assert names == ["transformer.wte", "transformer.wpe"][tied:]
    for name in names:
        reference.get_submodule(name).weight.data = model.get_submodule(name).dequantize()
    ids = torch.randint(99, (2, 9))
    assert same_bits(model(ids).logits, reference(ids).logits)


@pytest.mark.parametrize(
    ("recipe", "width", "value", "words"),
    [
        ("int8-rows", 8, torch.nan, "must be finite, but row 5"),
        ("int4-rows", 8, -torch.inf, "must be finite, but row 5"),
        ("int4-rows", 8, -7e4, "cannot be int4-rows: row 5 runs from -70000"),
        ("int2-rows", 8, 3e5, "cannot be int2-rows: row 5 .* overflows its float16"),
        ("int2-rows", 6, 0, "cannot be int2-rows: .*6"),
    ],
)
def test_a_bad_table_is_named_and_nothing_changes(device, recipe, width, value, words):
    model = nn.ModuleDict({"good": nn.Embedding(8, 8), "broken": nn.Embedding(8, width)}).to(device)
    model.broken.weight.data[5, 1] = value
    with pytest.raises(ValueError, match=f"layer 'broken' {words}"):
        hb.quantize_(model, recipe)
    assert recipes_of(model) == {}


@pytest.mark.parametrize(("recipe", "value"), [("int8-rows", -1e30), ("int4-rows", 3e5)])
def test_large_values_that_fit_are_taken(recipe, value):
    module = Embedding.from_pretrained(torch.tensor([[0, value]]), recipe=recipe)
    assert module.dequantize()[0, 1].item() == pytest.approx(value, rel=1e-3)


def test_packed_rows_are_used_as_they_are():
    rows = rowwise.quantize(torch.randn(9, 16), 4)
    module = Embedding.from_pretrained(rows, recipe="int4-rows", dtype=torch.float16)
    assert module.weight.rows.data_ptr() == rows.data_ptr()
    assert (module.num_embeddings, module.embedding_dim) == module.weight.shape == (9, 16)
    assert same_bits(module(torch.arange(9)), rowwise.dequantize(rows, 4, torch.float16))


def test_the_constructor_takes_pytorchs_arguments():
    assert repr(Embedding(5, 4, -1)) == "Embedding(5, 4, padding_idx=4, recipe=int8-rows)"
    with pytest.raises(TypeError, match="from_pretrained"):
        Embedding(5, 4, _weight=torch.ones(5, 4))


def test_moves_never_cast_the_rows(device):
    module = random_table()
    rows = module.weight.rows.clone()
    for move, dtype in (
        (lambda: module.to(device), torch.float32),
        (module.half, torch.float16),
        (lambda: module.type(torch.bfloat16), torch.bfloat16),
        (lambda: nn.Sequential(module).to("cpu", torch.float32)[0], torch.float32),
    ):
        assert move() is module
        assert same_bits(module.weight.rows.cpu(), rows)
        values = module(torch.arange(30, device=module.weight.device))
        assert same_bits(values.cpu(), rowwise.dequantize(rows, 4, dtype))
    with pytest.raises(TypeError, match="float64"):
        module.double()
    assert module.dtype == torch.float32
    assert module.share_memory().weight.rows.is_shared()


def test_copies_are_independent(device):
    module = random_table(kind=EmbeddingBag, device=device, mode="sum")
    ids = torch.randint(30, (4, 3), device=device)
    expected = module(ids)
    stream = io.BytesIO()
    torch.save(module, stream)
    clone = copy.deepcopy(module)
    module.reset_parameters()
    assert not module(ids).any()
    assert same_bits(clone(ids), expected)
    assert same_bits(torch.load(io.BytesIO(stream.getvalue()), weights_only=False)(ids), expected)


def test_a_state_dict_loads_in_place_even_after_inference_mode(device, tmp_path):
    source = random_table(device=device)
    save_file(source.state_dict(), tmp_path / "table.safetensors")
    target = nn.Embedding(30, 12, device=device)
    with torch.inference_mode():
        hb.quantize_(target, "int4-rows")
    address = target.weight.rows.data_ptr()
    target.load_state_dict(load_file(tmp_path / "table.safetensors"))
    assert target.weight.rows.data_ptr() == address
    assert same_bits(target.dequantize(), source.dequantize())


def test_files_of_format_version_1_still_open(device):
    stored = load_file(FIXTURES / "tables_v1.safetensors")
    pickled = torch.load(FIXTURES / "tables_v1.pt", device, weights_only=False)
    modules = nn.ModuleDict({recipe: Embedding(3, 8, device=device, recipe=recipe) for recipe in RECIPES})
    expected = {recipe: stored.pop(f"{recipe}.dequantized").to(device) for recipe in RECIPES}
    modules.load_state_dict(stored)
    ids = torch.arange(3, device=device)
    for recipe in RECIPES:
        assert same_bits(modules[recipe](ids), expected[recipe])
        assert same_bits(pickled[recipe](ids.view(3, 1)).view(3, 8), expected[recipe])


@pytest.mark.parametrize("assign", [False, True])
def test_building_on_the_meta_device(device, assign):
    source = random_table(device=device)
    module = nn.Embedding(30, 12, device="meta")
    hb.quantize_(module, "int4-rows")
    assert module(torch.zeros(5, dtype=torch.long, device="meta")).shape == (5, 12)
    with pytest.raises(NotImplementedError, match="meta"):
        module.to(device)
    (module if assign else module.to_empty(device=device)).load_state_dict(source.state_dict(), assign=assign)
    assert same_bits(module.dequantize(), source.dequantize())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda s: s.pop("weight"), "no weight;"),
        (lambda s: s.update(weight=s["weight"][1:]), r"\[30, 10\], got torch.uint8 \[29, 10\]"),
        (lambda s: s.update(weight=s["weight"].half()), "got torch.float16"),
        (lambda s: s["weight"][7].fill_(0xFF), "row 7 is not finite"),
        (lambda s: s["weight_format"][1].fill_(2), "int4-rows, but the stored weight is int2-rows"),
        (lambda s: s["weight_format"][0].fill_(2), "later version"),
        (lambda s: s.clear() or s.update(nn.Embedding(30, 12).state_dict()), "dense checkpoint"),
    ],
)
def test_a_bad_state_dict_is_refused_whole(spoil, words):
    module = random_table()
    before = module.dequantize()
    state = random_table().state_dict()
    spoil(state)
    with pytest.raises(RuntimeError, match=words):
        module.load_state_dict(state, strict=False)
    assert same_bits(module.dequantize(), before)


def test_missing_and_unexpected_keys_are_reported():
    result = random_table().load_state_dict({"weight_rows": torch.ones(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["weight", "weight_format"], ["weight_rows"])


def test_torch_compile(device):
    table, bag = random_table(device=device), random_table("int8-rows", EmbeddingBag, device)

    def model(ids, offsets):
        return table(ids), bag(ids), bag(ids.flatten(), offsets)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (2, 9):
        arguments = torch.randint(30, (count, 5), device=device), torch.arange(count, device=device)
        assert all(map(same_bits, compiled(*arguments), model(*arguments)))
