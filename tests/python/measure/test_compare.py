"""Reading a text, and the measures of quality against their plain definitions."""

import copy
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig

import hemibit as hb
from hemibit._text import MAX_BYTES, read_text
from hemibit.compare import sources
from hemibit.compare.comparison import compare
from hemibit.measure import shapes
from hemibit.measure.quality import Evaluator, split_windows

CPU = torch.device("cpu")
TEXT = "Le marché ouvre.\n\nA second line."


def quiet(_):
    """Ignores progress."""


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "text"
    path.write_bytes(f"{TEXT}\n".replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"", "no text", id="empty"),
        pytest.param(b"\xef\xbb\xbf \r\n", "no text", id="blank"),
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not valid UTF-8", id="binary"),
        pytest.param("text".encode("utf-16-le"), "NUL bytes.*save it as UTF-8", id="unmarked"),
        pytest.param("one\ncafé noir".encode("cp1252"), "not valid UTF-8 at line 2", id="cp1252"),
        pytest.param(TEXT.encode("utf-16"), "line 1; save it as UTF-8", id="utf-16"),
        pytest.param(b"a" * (MAX_BYTES + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_an_unusable_text_is_refused(tmp_path, data, message):
    path = tmp_path / "text"
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(path)


@pytest.mark.parametrize("start", [[], [-1]])
@pytest.mark.parametrize("length", [2, 7, 8, 9, 15, 100])
def test_windows_predict_each_token_once(start, length):
    tokens = list(range(length))
    windows = split_windows(tokens, start, context=8)
    assert [token for window in windows for token in window[len(start) + 1 :]] == tokens[1:]
    assert all(len(window) <= 8 and window[: len(start)] == start for window in windows)


@pytest.mark.parametrize(
    ("kind", "start", "settings"), [("llama", [], {}), ("gemma2", [1], {"final_logit_softcapping": 2.0})]
)
@torch.no_grad()
def test_quality_matches_its_definition(kind, start, settings):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        kind, num_hidden_layers=1, vocab_size=100, initializer_range=0.2, **sizes, **settings
    )
    original = shapes.random_model(config, torch.float32, CPU)
    converted = copy.deepcopy(original)
    hb.quantize_(converted, "e2m1")
    tokens = torch.randint(100, (350,)).tolist()

    def log_probabilities(model):
        windows = split_windows(tokens, start, 200)
        return torch.cat([model(torch.tensor([w])).logits[0, len(start) : -1] for w in windows]).log_softmax(
            1
        )

    p, q = log_probabilities(original), log_probabilities(converted)
    evaluator = Evaluator(tokens, start, context=200)
    first, second = evaluator.measure(original, quiet), evaluator.measure(converted, quiet)

    assert (first.kl, first.top1_agreement) == (0, 1)
    for quality, log_p in ((first, p), (second, q)):
        assert quality.perplexity == pytest.approx(
            F.nll_loss(log_p, torch.tensor(tokens[1:])).exp().item(), rel=1e-4
        )
    assert second.kl == pytest.approx(F.kl_div(q, p, log_target=True, reduction="batchmean").item(), rel=1e-3)
    assert second.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).double().mean().item())
    assert second.top1_agreement < 1


def test_only_one_model_is_in_memory_at_a_time():
    source = sources.from_shape("tiny", torch.float32, CPU)
    made = []

    def make():
        assert all(earlier() is None for earlier in made)
        model = source.make()
        made.append(weakref.ref(model))
        return model

    compare(replace(source, make=make), [hb.FPx(3, 2), hb.FPx(2, 1)], "", None, quiet)
    assert len(made) == 3
