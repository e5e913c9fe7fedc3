"""A mistake in a model's config.json gets one line with the field and the reason."""

import json
import sys

import pytest
from transformers import LagunaConfig, LlamaConfig, Mamba2Config

from hemibit.integrations.transformers.hub import Location

LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
LLAMA |= {"num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "SiLU"}, 'has hidden_act = "SiLU": transformers finds nothing named'),
        ({"rope_parameters": {"rope_type": "su"}}, "has rope_parameters = "),
        ({"vocab_size": 10**18}, f"has vocab_size = {10**18}: "),
        ({"hidden_size": -64}, "has hidden_size = -64; expected a positive"),
        ({"intermediate_size": "64"}, 'has intermediate_size = "64": '),
        ({"num_attention_heads": 0}, "has num_attention_heads = 0: "),
        ({"dtype": "bf16"}, 'has dtype = "bf16": '),
        ({"architectures": 5}, "has architectures = 5: "),
        ({"model_type": "lama"}, 'has model_type = "lama", which'),
        ({"model_type": None}, "lacks model_type"),
    ],
)
def test_the_field_is_named(refusal, tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    assert message in refusal("roofline", tmp_path)


@pytest.mark.parametrize("command", ["convert . ../out", "compare .", "generate . a", "plan . --max-kl 1"])
def test_every_command_names_it(refusal, tmp_path, monkeypatch, command):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"hidden_act": "SiLU"}))
    monkeypatch.chdir(tmp_path)
    assert "hidden_act" in refusal(*command.split())


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        (LLAMA | {"num_hidden_layers": 10**8}, "num_hidden_layers"),
        (LLAMA | {"num_labels": 10**8}, "num_labels"),
        (
            {"model_type": "llava", "text_config": {"num_hidden_layers": 10**8}},
            "text_config.num_hidden_layers",
        ),
        ({"model_type": "swin", "depths": [2, 10**8]}, "depths"),
        ({"model_type": "switch_transformers", "num_experts": 10**8}, "num_experts"),
    ],
)
def test_an_absurd_count_is_refused_before_transformers_is_imported(
    refusal, tmp_path, monkeypatch, settings, field
):
    monkeypatch.setitem(sys.modules, "transformers.utils", None)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    line = refusal("roofline", tmp_path)
    assert f"has {field} = " in line
    assert "expected at most" in line


@pytest.mark.parametrize(("encoding", "message"), [("utf-8-sig", "BOM"), ("utf-16", "save it as UTF-8")])
def test_an_encoding_that_transformers_refuses_is_named(refusal, tmp_path, encoding, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding=encoding)
    assert message in refusal("roofline", tmp_path)


# Mamba2 has an infinite value, and Laguna has a count for each layer.
@pytest.mark.parametrize("kind", [LlamaConfig, Mamba2Config, LagunaConfig])
def test_a_sound_config_reads_as_in_transformers(tmp_path, kind):
    kind().save_pretrained(tmp_path)
    ours, theirs = Location(str(tmp_path)).config, kind.from_pretrained(tmp_path)
    assert ours.to_dict() == theirs.to_dict() | {"_name_or_path": str(tmp_path)}
