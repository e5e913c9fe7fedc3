"""Every way of decoding gives the greedy continuation, and the static step can be captured."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoConfig

import hemibit as hb
from hemibit.measure import shapes
from hemibit.measure.decoding import DecodeMode, StaticDecoder, choose_mode, make_decoder

STEPS = 12
PROMPT = torch.tensor([[5, 17, 99, 3, 42, 8]])
# Mistral's window is shorter than the continuation, and a padding token makes GPT-2 inspect its input.
ARCHITECTURES = {"llama": {}, "gpt2": {"pad_token_id": 0}, "mistral": {"sliding_window": 8}}


def small_model(kind, dtype=torch.float32, device="cpu", **settings):
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=3,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=200,
        initializer_range=0.2,
        **ARCHITECTURES.get(kind, {}),
        **settings,
    )
    model = shapes.random_model(config, dtype, torch.device(device))
    hb.quantize_(model, "fp6")
    return model


@torch.no_grad()
def assert_greedy(model, tokens, slack=1e-4):
    """Each token is the likeliest, up to rounding, when the whole text is run without a cache."""
    assert len(tokens) == STEPS + 1
    assert len(set(tokens)) > 2
    text = torch.tensor([PROMPT[0].tolist() + tokens], device=model.device)
    logits = model(text[:, :-1], use_cache=False).logits[0, -len(tokens) :]
    chosen = logits.gather(1, text[0, -len(tokens) :, None])[:, 0]
    assert (logits.amax(1) - chosen).max() <= slack


def decoded(model, mode):
    decoder = make_decoder(model, PROMPT.to(model.device), STEPS, mode)
    decoder.time_step(rounds=2)
    return decoder.tokens()


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_eager_decoding_is_greedy(kind):
    model = small_model(kind)
    assert_greedy(model, decoded(model, DecodeMode.EAGER))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_all_layers_share_one_compiled_graph(monkeypatch, kind):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model = small_model(kind)
    assert_greedy(model, decoded(model, DecodeMode.COMPILED))
    assert len(graphs) == 1
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_recorded_step_advances_when_replayed(kind):
    # Like a CUDA graph, a trace keeps only tensor operations, and fails if a value is read on the host.
    model = small_model(kind)
    decoder = StaticDecoder(model, PROMPT, STEPS, compiled=False)
    decoder.restart()
    replay = make_fx(lambda: decoder.step())()
    assert "lift_fresh" not in replay.code, "a tensor made from host data cannot be captured"
    decoder.restart()
    with torch.no_grad():
        for _ in range(STEPS):
            replay()
    assert_greedy(model, decoder.tokens())


def test_a_model_that_cannot_be_captured_is_refused_with_the_reason():
    model = small_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(ValueError, match="rotary embedding"):
        choose_mode(model, DecodeMode.COMPILED)


@pytest.mark.parametrize(
    ("shape", "parameters"), [("llama-3-8b", 8_030_261_248), ("llama-3.2-1b", 1_235_814_400)]
)
def test_shapes_have_their_models_sizes(shape, parameters):
    model = shapes.random_model(shapes.shape_config(shape), torch.bfloat16, torch.device("meta"))
    assert shapes.model_bytes(model) == 2 * parameters


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "mode"), [*((kind, DecodeMode.GRAPH) for kind in ARCHITECTURES), ("llama", DecodeMode.COMPILED)]
)
def test_replayed_decoding_is_greedy(kind, mode):
    model = small_model(kind, torch.float16, "cuda")
    assert_greedy(model, decoded(model, mode), slack=0.1)
