"""The squared-ReLU feed-forward block, and how `quantize_` finds it."""

import copy
import importlib
import itertools
import math
import pickle
from unittest import mock

import pytest
import torch
from fp8_reference import exact, mean_error, pruned
from reference import DTYPES, same_bits
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import hemibit as hb
from hemibit.ops import functional
from hemibit.quantize import convert
from hemibit.quantize.blocks import KNOWN_BLOCKS

pytestmark = pytest.mark.timeout(120, method="thread")

VARIANTS = ["fp8", "fp8-fast", hb.SparseFP8(prune=True), "fp8-sparse-act", "fp8-sparse-act-fast"]
# Tokens, and the sizes of the input, the hidden values and the output.
SHAPES = [
    (1, 16, 1, 8),
    (3, 72, 100, 40),
    (17, 33, 130, 65),
    (70, 130, 259, 64),
    (131, 64, 514, 100),
    (600, 256, 1030, 258),
]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def float_layers(k, hidden, n, device="cpu", dtype=torch.bfloat16, bias=True):
    return nn.Linear(k, hidden, bias, device, dtype), nn.Linear(hidden, n, bias, device, dtype)


def float_block(k=32, hidden=64):
    up, down = float_layers(k, hidden, k, dtype=torch.float32)
    return nn.Sequential(up, hb.SquaredReLU(), down)


def documented(mlp, x):
    """The block in float64, but for the roundings and the mask that the docs name."""

    def layer(linear, tokens):
        bias = 0 if linear.bias is None else linear.bias.double()
        return exact(*hb.fp8.quantize(tokens)) @ linear.dequantize(torch.float32).double().T + bias

    hidden = layer(mlp.up_proj, x).relu().square().bfloat16()
    masks = isinstance(mlp.down_proj.recipe, hb.SparseActivationFP8)
    return layer(mlp.down_proj, pruned(hidden) if masks else hidden)


def relative_norm(y, expected):
    return float((y.double() - expected.double()).norm() / expected.double().norm())


def fused_calls(model, *args):
    with mock.patch.object(functional, "mlp", wraps=functional.mlp) as fused:
        model(*args)
    return fused.call_count


class TestBlock:
    @pytest.mark.parametrize("recipe", VARIANTS)
    def test_follows_its_documented_arithmetic(self, backend, recipe):
        for ((m, *sizes), bias), dtype in zip(
            itertools.product(SHAPES, (True, False)), itertools.cycle(DTYPES)
        ):
            mlp = hb.SquaredReLUMLP.from_float(*float_layers(*sizes, backend, dtype, bias), recipe)
            x = torch.randn(m, sizes[0], device=backend, dtype=dtype)
            y, expected = mlp(x), documented(mlp, x)
            assert (y.shape, y.dtype) == (expected.shape, dtype)
            assert (y.double() - expected).norm() <= 3e-2 * expected.norm(), (m, sizes, dtype)
            assert same_bits(mlp(x), y)

    @pytest.mark.parametrize("m", [5, 40, 100, 300, 1100])
    @pytest.mark.parametrize("recipe", VARIANTS)
    def test_is_exact_where_nothing_rounds(self, backend, recipe, m):
        """Small integers, with 448 in each row to make every scale a power of two."""
        k, hidden, n = 40, 390, 72
        x, w1, w2 = (torch.randint(-1, 2, shape).float() for shape in ((m, k), (hidden, k), (n, hidden)))
        x[:, 0], x[:, 1], x[:, 8:] = 448, 0, 0
        w1[:, 0], w1[:, 1], w1[-2:] = 0, 448, 0
        w2[:, -2], w2[:, -1] = 448, 0
        w1, w2 = pruned(w1), pruned(w2)
        b1 = torch.randint(-2, 1, (hidden,)).float()
        b1[-2:] = torch.tensor([0, 21.125])  # whose square is 446 in bfloat16
        up, down = float_layers(k, hidden, n, backend, torch.float16)
        for parameter, value in (
            (up.weight, w1),
            (up.bias, b1),
            (down.weight, w2),
            (down.bias, torch.zeros(n)),
        ):
            parameter.copy_(value)
        mlp = hb.SquaredReLUMLP.from_float(up, down, recipe)
        x = x.to(backend, torch.float16)
        assert torch.equal(mlp(x), documented(mlp, x).float().half())

    @pytest.mark.parametrize("m", [8, 300])
    def test_activations_that_are_sparse_already_lose_nothing(self, backend, m):
        up, down = float_layers(64, 256, 64, backend)
        up.bias.view(-1, 4)[:, 1:3] = -100
        dense, sparse = (hb.SquaredReLUMLP.from_float(up, down, "fp8", choice) for choice in (False, True))
        x = torch.randn(m, 64, device=backend, dtype=torch.bfloat16)
        assert sparse.dropped_share(x) == 0
        assert mean_error(sparse(x), dense(x).double()) < 2**-9

    def test_tells_the_share_that_is_dropped(self, device):
        mlp = hb.SquaredReLUMLP.from_float(*float_layers(256, 1024, 8, device, bias=False), "fp8-sparse-act")
        x = torch.randn(128, 256, device=device, dtype=torch.bfloat16)
        assert mlp.dropped_share(x) == pytest.approx(0.1875, abs=0.01)

    @pytest.mark.parametrize("recipe", VARIANTS)
    def test_a_square_beyond_float16_stays_finite(self, backend, recipe):
        up, down = float_layers(16, 64, 8, backend, torch.float16)
        up.bias[3] = 300
        mlp = hb.SquaredReLUMLP.from_float(up, down, recipe)
        assert mlp(torch.zeros(4, 16, device=backend, dtype=torch.float16)).isfinite().all()

    @pytest.mark.parametrize("m", [8, 200])
    @pytest.mark.parametrize("recipe", VARIANTS)
    def test_a_bad_token_spoils_only_itself(self, backend, recipe, m):
        mlp = hb.SquaredReLUMLP.from_float(*float_layers(64, 130, 32, backend), recipe)
        x = torch.randn(m, 64, device=backend, dtype=torch.bfloat16)
        x[5:7] = 0
        expected = mlp(x)
        x[5, 1], x[6, 2] = math.nan, math.inf
        y = mlp(x)
        assert expected.isfinite().all()
        assert y[5:7].isnan().all()
        y[5:7] = expected[5:7]
        assert same_bits(y, expected)

    @pytest.mark.filterwarnings("ignore:Initializing zero-element")
    @pytest.mark.parametrize("sizes", [(0, 8, 4), (8, 0, 4), (8, 8, 0), (8, 8, 4)])
    def test_any_rank_stride_and_empty_size(self, backend, sizes):
        mlp = hb.SquaredReLUMLP.from_float(*float_layers(*sizes, backend), "fp8-sparse-act")
        x = torch.randn(sizes[0], 3, 2, device=backend, dtype=torch.bfloat16).permute(2, 1, 0)
        torch.testing.assert_close(mlp(x).double(), documented(mlp, x), rtol=1e-2, atol=1e-2)
        assert mlp(x[:, :0]).shape == (2, 0, sizes[2])

    @pytest.mark.parametrize("recipe", ["fp8", "fp8-sparse-act"])
    def test_hooks_and_gradients_get_the_steps_between(self, recipe):
        mlp = hb.SquaredReLUMLP.from_float(*float_layers(32, 64, 32, dtype=torch.float32), recipe)
        x = torch.randn(4, 32)
        fused = mlp(x)
        assert fused_calls(mlp, x) == 1
        with torch.enable_grad():
            y = mlp(x.clone().requires_grad_())
            y.sum().backward()
        assert mlp.up_proj.bias.grad.any()
        assert relative_norm(y, fused) < 3e-2
        seen = []
        mlp.up_proj.register_forward_hook(lambda _, __, output: seen.append(output.shape))
        assert fused_calls(mlp, x) == 0
        assert seen == [(4, 64)]

    def test_compiling_and_autocast(self, device):
        mlp = hb.SquaredReLUMLP.from_float(*float_layers(32, 64, 16, device, torch.float32), "fp8-sparse-act")
        x = torch.randn(4, 32, device=device)
        assert same_bits(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x))
        with torch.autocast(device, torch.bfloat16):
            y = mlp(x)
        assert same_bits(y, mlp.bfloat16()(x.bfloat16()))
        assert mlp.kernel_for(4).count(" + ") == 1

    def test_other_recipes_run_layer_by_layer(self):
        mlp = hb.SquaredReLUMLP.from_float(*float_layers(32, 64, 16), "fp6")
        x = torch.randn(4, 32).bfloat16()
        assert same_bits(mlp(x), mlp.down_proj(mlp.up_proj(x).relu().square()))

    def test_refusals(self):
        with pytest.raises(ValueError, match="gives 64 features, but the second takes 8"):
            hb.SquaredReLUMLP.from_float(nn.Linear(8, 64), nn.Linear(8, 8), "fp8")
        with pytest.raises(ValueError, match=r"need dense FP8 .* got fp8-sparse"):
            hb.SquaredReLUMLP.from_float(*float_layers(8, 8, 8), hb.SparseFP8(True), sparse_activations=True)
        with pytest.raises(TypeError, match="from_float"):
            hb.SquaredReLUMLP(*float_layers(8, 8, 8))
        with pytest.raises(RuntimeError, match=r"x must have shape \[..., 8\]"):
            hb.SquaredReLUMLP.from_float(*float_layers(8, 8, 8), "fp8")(torch.ones(2, 9).bfloat16())


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.second, self.act, self.first = reversed(float_block())

    def forward(self, hidden_states):
        return self.second(self.act(self.first(hidden_states)))


class Switched(Chain):
    skip = False

    def forward(self, x):
        self.hidden = self.act(self.first(x))
        return x if self.skip else self.second(self.hidden)


class ResidualSequence(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class TestFusing:
    @pytest.mark.parametrize("recipe", VARIANTS)
    def test_a_sequence_keeps_its_names_and_runs_fused(self, recipe):
        model = nn.Sequential(nn.LayerNorm(32), *float_block(), nn.Tanh(), *float_block())
        blocks = [hb.SquaredReLUMLP.from_float(model[i], model[i + 2], recipe) for i in (1, 5)]
        report = hb.quantize_(model, recipe)
        assert report.fused == (("1", "3"), ("5", "7"))
        assert "Fused with the squared ReLU between them:\n  1  3\n  5  7" in str(report)
        x = torch.randn(4, 32)
        expected = blocks[1](blocks[0](model[0](x)).tanh())
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
            assert same_bits(same(x), expected)
        assert same_bits(model[1:4](x), blocks[0](x))

    @pytest.mark.parametrize("architecture", ["nemotron", "arcee"])
    @pytest.mark.parametrize("recipe", ["fp8", "fp8-sparse-act"])
    def test_a_real_architecture(self, architecture, recipe):
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 100}
        config = AutoConfig.for_model(
            architecture,
            num_attention_heads=2,
            num_key_value_heads=2,
            bos_token_id=1,
            eos_token_id=2,
            **sizes,
        )
        model, fresh = (AutoModelForCausalLM.from_config(config).eval() for _ in range(2))
        original = model.model.layers[0].mlp
        original_class = type(original)
        block = hb.SquaredReLUMLP.from_float(original.up_proj, original.down_proj, recipe)
        report = hb.quantize_(model, recipe)
        assert report.fused == tuple(
            (f"model.layers.{i}.mlp.up_proj", f"model.layers.{i}.mlp.down_proj") for i in range(2)
        )
        assert len(report.converted) == (12 if recipe == "fp8" else 4)
        assert isinstance(original, hb.SquaredReLUMLP)
        assert isinstance(original, original_class)
        x = torch.randn(2, 3, 64)
        assert same_bits(original(x), block(x))

        tokens = torch.randint(0, 100, (1, 9))
        assert fused_calls(model, tokens) == 2
        convert.prepare_(fresh, convert.recipes_of(model))
        fresh.load_state_dict(model.state_dict())
        for same in (fresh, pickle.loads(pickle.dumps(model))):
            assert same_bits(same(tokens).logits, model(tokens).logits)

    @pytest.mark.parametrize("name", KNOWN_BLOCKS)
    def test_a_known_block_only_calls_its_three_children(self, name):
        module, _, kind = name.rpartition(".")
        block = object.__new__(getattr(importlib.import_module(module), kind))
        nn.Module.__init__(block)
        for key, child in zip(KNOWN_BLOCKS[name], float_block(), strict=True):
            block.add_module(key, child)
        x = torch.randn(4, 32)
        assert same_bits(block(x), nn.Sequential(*block.children())(x))
        assert hb.quantize_(block, "fp8").fused == (KNOWN_BLOCKS[name][::2],)

    @pytest.mark.parametrize("make", [Chain, Switched, lambda: ResidualSequence(*float_block())])
    def test_a_users_own_forward_is_kept(self, make):
        model = make()
        kind = type(model)
        report = hb.quantize_(model, "fp8-sparse-act")
        assert not report.converted
        assert all("no squared ReLU is known" in weight.reason for weight in report.skipped)
        assert not hb.quantize_(model, "fp8").fused
        assert type(model) is kind

    def test_a_named_layer_beside_a_squared_relu_does_not_apply_it_again(self):
        model = Switched()
        block = hb.SquaredReLUMLP.from_float(model.first, model.second, "fp8-sparse-act")
        hb.quantize_(model, {"first": "fp8", "second": "fp8-sparse-act"})
        x = torch.randn(4, 32)
        assert relative_norm(model(x), block(x)) < 3e-2
        assert model.hidden.min() == 0
        model.skip = True
        assert model(x) is x

    def test_a_layer_that_is_also_used_without_the_activation_is_left_alone(self):
        model = float_block(32, 32)
        model.append(model[2])
        assert not hb.quantize_(model, "fp8-sparse-act").converted

    def test_a_named_layer_applies_the_activation_itself_and_once(self):
        up, activation, down = float_block()
        block = hb.SquaredReLUMLP.from_float(up, down, "fp8-sparse-act")
        x = torch.randn(4, 32)
        for model in map(copy.deepcopy, (nn.Sequential(up, down), nn.Sequential(up, activation, down))):
            last = model[-1]
            hb.quantize_(model, "fp8-sparse-act", lambda module, _, last=last: module is last)
            assert relative_norm(model(x), block(x)) < 0.2
            hb.quantize_(model, "fp8-fast")
            assert same_bits(model(x), block(x))

    def test_weight_only_recipes_change_no_container(self):
        model = float_block()
        assert not hb.quantize_(model, "fp6").fused
        assert type(model) is nn.Sequential
