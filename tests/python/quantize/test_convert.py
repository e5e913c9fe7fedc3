"""Which layers quantize_ converts, and what it reports."""

import copy

import pytest
import torch
import transformers
from reference import assert_product, same_bits
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear

import hemibit as hb
from hemibit.quantize.ties import find_ties


def reasons(report):
    return {entry.name: entry.reason for entry in report.skipped}


def test_a_bare_linear_changes_in_place(device):
    layer = nn.Linear(256, 128, device=device, dtype=torch.float16)
    dense = layer.weight.detach().double()
    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    report = hb.quantize_(layer, "fp6")
    assert type(layer) is hb.Linear
    x = torch.randn(3, 256, device=device, dtype=torch.float16)
    assert_product(layer(x), x, layer)
    assert calls == [1]

    (entry,) = report.converted
    assert (entry.recipe, entry.shape, entry.bytes_before) == ("fp6", (128, 256), 128 * 256 * 2)
    assert entry.bytes_after == 128 * 256 * 6 // 8 + 128 * 4
    error = (layer.dequantize(torch.float32) - dense).norm() / dense.norm()
    assert entry.error == pytest.approx(error.item(), rel=1e-6)
    assert f"fp6  64.00 KiB -> 24.50 KiB  error {error:.2%}" in str(report)


def test_from_float_leaves_its_source_alone():
    dense = nn.Linear(16, 8).eval()
    before = copy.deepcopy(dense)
    layer = hb.Linear.from_float(dense, hb.FPx(2, 3))
    assert not layer.training
    layer.bias.data.zero_()
    assert type(dense) is nn.Linear
    assert same_bits(dense.weight, before.weight)
    assert same_bits(dense.bias, before.bias)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_language_models(device, family, tied):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    config = transformers.AutoConfig.for_model(family, vocab_size=99, tie_word_embeddings=tied, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    reference = copy.deepcopy(model)
    report = hb.quantize_(model, "fp6")
    assert len(report.converted) == (8 if family == "gpt2" else 14)
    assert reasons(report)["lm_head"].startswith("tied to" if tied else "the output head")

    for entry in report.converted:
        w = model.get_submodule(entry.name).dequantize()
        reference.get_submodule(entry.name).weight.data.copy_(w.T if family == "gpt2" else w)
    ids = torch.randint(99, (2, 9), device=device)
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, atol=1e-4, rtol=1e-4)

    second = hb.quantize_(model, "e2m1", lambda module, name: name == "lm_head")
    assert [entry.name for entry in second.converted] == ([] if tied else ["lm_head"])
    assert reasons(second)[report.converted[0].name] == "already fp6"


def test_everything_left_alone_is_listed():
    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x).sigmoid()

    names = ["plain", "refused", "first", "second", "view", "wrapped"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names} | {"gated": Gated(8, 8)})
    model.second.weight = model.first.weight
    model.view.weight = nn.Parameter(model.first.weight.detach().t())
    model.wrapped.forward = lambda x: x
    model.again = model.plain
    model.experts = nn.Parameter(torch.ones(4, 256, 256))

    report = hb.quantize_(model, "fp6", lambda module, name: name != "refused")
    assert [entry.name for entry in report.converted] == ["plain"]
    assert type(model.again) is hb.Linear
    assert {name: reason.split()[0] for name, reason in reasons(report).items()} == {
        "experts": "not",
        "refused": "not",
        "first": "tied",
        "second": "tied",
        "view": "tied",
        "wrapped": "its",
        "gated": "Gated",
    }
    assert "[4, 256, 256]  1.00 MiB" in str(report)


def test_neighbours_in_one_buffer_are_not_tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].weight, model[1].weight = map(nn.Parameter, torch.randn(2, 8, 8))
    assert len(hb.quantize_(model, "fp6").converted) == 2


def test_pytorchs_own_transformer_layer():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    reference = copy.deepcopy(model)
    assert "self_attn.out_proj" in reasons(hb.quantize_(model, "fp6"))
    for name in ("linear1", "linear2"):
        reference.get_submodule(name).weight.data.copy_(model.get_submodule(name).dequantize())
    x = torch.randn(2, 5, 32)
    with torch.no_grad():  # which would take the fused path that reads the weights directly
        torch.testing.assert_close(model(x), reference(x))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_weight_is_named_and_nothing_changes(device, bad):
    model = nn.ModuleDict({"good": nn.Linear(8, 8), "broken": nn.Linear(8, 8)}).to(device)
    model.broken.weight.data[3, 4] = bad
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="layer 'broken' must be finite"):
        hb.quantize_(model, "fp6")
    assert all(type(layer) is nn.Linear for layer in model.values())
    assert all(same_bits(tensor, before[key]) for key, tensor in model.state_dict().items())


def test_bad_arguments():
    with pytest.raises(TypeError, match="got Tensor"):
        hb.quantize_(torch.ones(2, 2), "fp6")
    with pytest.raises(ValueError, match="unknown recipe 'nf4'"):
        hb.quantize_(nn.ReLU(), "nf4")
    with pytest.raises(
        TypeError, match=r"layer '0' must be float32, float16 or bfloat16, got torch\.float64"
    ):
        hb.quantize_(nn.Sequential(nn.Linear(8, 8).double()), "fp6")


def test_names_cannot_steer_the_terminal():
    text = str(hb.quantize_(nn.ModuleDict({"a\x1b[2J\nb": nn.Linear(8, 8)}), "fp6"))
    assert r"a\x1b[2J\nb" in text


def test_a_mapping_gives_each_layer_its_recipe():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    report = hb.quantize_(model, {"2": "fp6", "0": hb.FP8()})
    assert [(layer.name, layer.recipe) for layer in report.converted] == [("0", "fp8"), ("2", "fp6")]
    assert [(weight.name, weight.reason) for weight in report.skipped] == [("1", "given no recipe")]


def test_a_mapping_that_names_a_missing_layer_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="cannot convert 'mlp': the model has no such layer"):
        hb.quantize_(model, {"0": "fp6", "mlp": "fp6"})
    assert type(model[0]) is nn.Linear


def test_the_printed_report_folds_a_layer_that_many_blocks_repeat():
    blocks = [nn.ModuleDict({"fc1": nn.Linear(64, 64), "fc2": nn.Linear(64, 64)}) for _ in range(12)]
    blocks[3]["fc2"] = nn.Linear(64, 128)
    report = hb.quantize_(nn.ModuleList(blocks), "fp6")
    lines = str(report).splitlines()[2:]
    assert [line.split("  ")[1] for line in lines] == ["*.fc1 (12 layers)", "*.fc2 (11 layers)", "3.fc2"]
    worst = max(layer.error for layer in report.converted if layer.name.endswith("fc1"))
    assert "192.00 KiB -> " in lines[0]
    assert lines[0].endswith(f"error up to {worst:.2%}")
    assert len(report.converted) == 24


def test_routers_heads_and_adapters_stay_dense_by_default():
    class TopKRouter(nn.ModuleDict):
        pass

    def layers(*names):
        return {name: nn.Linear(8, 8) for name in names}

    model = nn.ModuleDict(layers("router", "classifier", "lora_A", "gate", "gate_proj"))
    model.moe = nn.ModuleDict(layers("gate", "shared_expert_gate") | {"experts": nn.ModuleDict(layers("a"))})
    model.chooser = TopKRouter(layers("layer"))
    by_default = hb.quantize_(copy.deepcopy(model), "fp6")
    assert [layer.name for layer in by_default.converted] == ["gate", "gate_proj", "moe.experts.a"]
    assert list(reasons(hb.quantize_(model, "fp6", lambda *_: True))) == ["lora_A"]
    assert hb.quantize_(model, {"lora_A": "fp6"}).converted


def test_a_task_head_of_transformers_stays_dense():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(vocab_size=9, **sizes))
    left = reasons(hb.quantize_(model, "fp6"))
    assert [name for name in left if "task head" in left[name]] == ["classifier.dense", "classifier.out_proj"]


def test_a_subclass_that_is_a_plain_layer_converts_and_comes_back():
    class Zeroed(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    class WithMethod(nn.Linear):
        def rank(self):
            return self.in_features

    kinds = [Zeroed, FalconLinear, WithMethod]
    model = nn.Sequential(*(kind(8, 8) for kind in kinds))
    assert [layer.name for layer in hb.quantize_(model, "fp6").converted] == ["0", "1"]
    hb.dequantize_(model)
    assert list(map(type, model)) == kinds


def test_dequantizing_refuses_a_layer_that_applies_its_own_activation():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    hb.quantize_(model, {"0": "fp8", "1": "fp8-sparse-act"})
    with pytest.raises(ValueError, match="'1': it applies a squared ReLU"):
        hb.dequantize_(model)
    assert type(model[0]) is hb.Linear


def test_ties_are_found_among_any_views_of_one_buffer():
    buffer, spans = torch.zeros(400), [sorted(pair) for pair in torch.randint(400, (40, 2)).tolist()]
    spans = [(start, min(end, start + 12)) for start, end in spans]
    model = nn.ParameterList(nn.Parameter(buffer[start:end]) for start, end in spans)
    pairs = {
        (str(i), str(j))
        for i, a in enumerate(spans)
        for j, b in enumerate(spans)
        if i != j and max(a[0], b[0]) < min(a[1], b[1])
    }
    ties = find_ties(model)
    assert 0 < len(ties) < len(spans)
    assert ties.keys() == {first for first, _ in pairs}
    assert set(ties.items()) <= pairs
