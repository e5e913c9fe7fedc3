"""Calibrated rounding of a model in memory."""

import copy
import threading

import pytest
import torch
from language_models import make
from reference import GROUPED, same_bits, uneven_weight
from torch import nn

import hemibit as hb
from hemibit.ops.native import ops
from hemibit.quantize.calibration.rounding import feedback_of, hessian_of, round_weight
from hemibit.recipes import as_recipe

K = 200


def correlated(*shape, k=K):
    """Inputs of uneven energy, most of which lies in a few directions, as a trained model's does."""
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(k, k, generator=generator) * torch.logspace(0, -2, k)[:, None]
    return torch.randn(*shape, k) @ mixing * torch.rand(k, generator=generator).add(0.2)


def reasons(report):
    return {layer.name: layer.why_nearest for layer in report.converted}


def assert_same_state(model, other):
    assert model.state_dict().keys() == other.state_dict().keys()
    assert all(same_bits(tensor, other.state_dict()[key]) for key, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    "recipe", [*GROUPED, "6bit", "fp6", "e2m1", "fp8-a16", "int4-g32-scattered", hb.SparseFP8(prune=True)]
)
@torch.no_grad()
def test_unseen_inputs_meet_under_half_of_the_squared_error(device, recipe):
    dense = nn.Linear(K, 70, device=device)
    nearest, calibrated = copy.deepcopy(dense), copy.deepcopy(dense)
    hb.quantize_(nearest, recipe)
    (layer,) = hb.quantize_(calibrated, recipe, calibration=list(correlated(4, 500))).converted
    assert layer.calibrated
    assert (calibrated.recipe, calibrated.weight.nbytes) == (nearest.recipe, nearest.weight.nbytes)
    assert layer.error == pytest.approx(
        float((calibrated.weight - dense.weight).norm() / dense.weight.norm()), 1e-3
    )
    x = correlated(500).to(device)
    errors = [(x @ (each.weight - dense.weight).T).square().sum() for each in (nearest, calibrated)]
    assert errors[1] < errors[0] / 2


def test_the_feedback_is_gptqs():
    """The paper's form, which updates the weights through the Cholesky factor of the inverse Hessian."""
    w, recipe = torch.randn(20, K), as_recipe("int4")
    hessian = hessian_of([correlated(2000)], K, w.device)
    feedback = feedback_of(hessian, by_fours=False)
    portable, _ = round_weight(w, recipe, feedback)
    order, scale = hessian.diagonal().argsort(descending=True), portable[1].double()
    damped = (hessian + 0.05 * hessian.diagonal().diag())[order][:, order].double()
    upper, rest = torch.linalg.cholesky(damped.inverse(), upper=True), w[:, order].double()
    for j in range(K):
        rounded = (rest[:, j] / scale).round().clamp(-8, 7) * scale
        rest[:, j:] -= torch.outer((rest[:, j] - rounded) / upper[j, j], upper[j, j:])
    found = hb.QuantizedWeight.from_portable(portable, recipe, w.shape, w.dtype).dequantize()
    torch.testing.assert_close(found[:, order], rest.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["e2m3", "int3", "int4-g32-zp", "mxfp4", "nvfp4"])
def test_the_searched_scales_are_better_in_every_row(device, name, dtype):
    w, recipe = uneven_weight(40, K, dtype).to(device) * 64, as_recipe(name)
    importance = torch.rand(K, device=device) ** 8
    searched = hb.QuantizedWeight.from_portable(
        ops.search_scales(w, importance, recipe.format.id), recipe, w.shape, dtype
    )
    plain, ours = (
        ((each.dequantize(torch.float32) - w).square() * importance).sum(1)
        for each in (hb.quantize_weight(w, recipe), searched)
    )
    assert (ours <= plain * (1 + 1e-5)).all()
    assert ours.sum() < 0.95 * plain.sum()


def test_a_transformer_is_calibrated_in_one_pass_and_alike_each_time():
    model, tokens = make(dtype=torch.float32).train(), torch.randint(256, (8, 64))
    again, steps, passes = copy.deepcopy(model), [], []
    model.model.embed_tokens.register_forward_hook(lambda *_: passes.append(1))
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("the logits are not needed"))
    report = hb.quantize_(model, "int4-g32", calibration=tokens.split(2), progress=steps.append)
    assert (len(passes), len(steps), model.training) == (4, 14, True)
    assert all(layer.calibrated for layer in report.converted)
    assert "Calibrated 14 of them" in str(report)
    hb.quantize_(again, "int4-g32", calibration=({"input_ids": each} for each in tokens.split(2)))
    assert_same_state(model, again)


def test_padding_is_left_out():
    models, tokens = (
        [make(dtype=torch.float32, num_hidden_layers=1) for _ in range(2)],
        torch.randint(256, (8, 64)),
    )
    mask = (torch.arange(64) < 40).long().expand(8, -1)
    for model, filler in zip(models, (0, 7), strict=True):
        padded = {"input_ids": tokens.masked_fill(mask == 0, filler), "attention_mask": mask}
        assert all(layer.calibrated for layer in hb.quantize_(model, "e2m2", calibration=padded).converted)
    assert_same_state(*models)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.twice, self.last = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, expert):
        return self.last(input=self.twice(self.twice(self.experts[expert](x))))


def test_batches_may_take_different_paths():
    model, nearest = Mixture(), Mixture()
    nearest.load_state_dict(model.state_dict())
    batches = [(torch.randn(100, 16), 2), {"x": torch.randn(100, 16), "expert": 0}]
    report = hb.quantize_(model, "e2m1", calibration=batches)
    assert reasons(report) == {
        "experts.0": None,
        "experts.1": "no token reached it",
        "experts.2": None,
        "twice": "it runs more than once in a pass",
        "last": None,
    }
    assert "as no token reached it:\n  experts.1" in str(report)
    hb.quantize_(nearest, "e2m1")
    for name, reason in reasons(report).items():
        assert torch.equal(*(each.get_submodule(name).weight for each in (model, nearest))) == bool(reason)


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.randn(63, 64), "fewer tokens than it has inputs"),
        (torch.randn(500, 64) * (torch.arange(64) != 9), "always zero"),
        (torch.randn(500, 1) * torch.randn(64), "singular"),
        (torch.zeros(0, 64), "no token reached it"),
    ],
)
def test_inputs_that_cannot_guide_give_nearest_rounding(x, reason):
    layer = nn.Linear(64, 8)
    expected = hb.quantize_weight(layer.weight, "fp6")
    report = hb.quantize_(layer, "fp6", calibration=x)
    assert reason in str(report).replace("\n", " ")
    assert not report.converted[0].calibrated
    assert torch.equal(layer.weight, expected)


def interrupt(step):
    if "2" in step:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": [torch.randn(50, 8), torch.full((1, 8), torch.nan)]}, ValueError, "layer '0'.*NaN"),
        ({"calibration": [torch.randn(50, 8)] * 2, "progress": interrupt}, KeyboardInterrupt, None),
        ({"calibration": [torch.randn(50, 8), {"other": 1}]}, TypeError, "other"),
        ({"calibration": []}, ValueError, "got none"),
        ({"calibration": iter(lambda: torch.ones(1, 8), None)}, ValueError, "1 to 1024 batches"),
        ({"calibration": "notes.txt"}, TypeError, "got str"),
        ({"calibration": [[1, 2, 3]]}, TypeError, "got list"),
    ],
)
def test_a_failure_leaves_the_model_and_the_process_as_they_were(options, error, message):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    before, threads = copy.deepcopy(model), threading.active_count()
    with pytest.raises(error, match=message):
        hb.quantize_(model, "fp6", **options)
    assert_same_state(model, before)
    assert (threading.active_count(), model.training) == (threads, True)
    assert not any(each._forward_pre_hooks for each in model.modules())
