"""Shards do not repeat the manifest, and their codes are never taken for weights."""

import pytest
import torch
from language_models import edit_json, load, logits, make
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hemibit as hb
from hemibit.checkpoint.files import INDEX, read_json


@pytest.fixture
def expected():
    hb.quantize_(model := make(), "fp8")
    return model


@pytest.fixture(params=["convert", "save_pretrained"])
def sharded(request, run_json, tmp_path, expected):
    if request.param == "convert":
        make().save_pretrained(tmp_path / "dense", max_shard_size="60KB")
        run_json("convert", tmp_path / "dense", tmp_path / "out", "--recipe", "fp8")
    else:
        expected.save_pretrained(tmp_path / "out", max_shard_size="60KB")
    return tmp_path / "out"


def test_the_config_or_the_index_is_enough(sharded, expected):
    shards = list(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    assert not any("proj" in safe_open(shard, "pt").metadata()["hemibit"] for shard in shards)
    assert torch.equal(logits(load(sharded)), logits(load_again(expected, sharded.parent)))
    (sharded / "config.json").unlink()
    hb.load_(model := make(), sharded / INDEX)
    assert torch.equal(logits(model), logits(expected))


def load_again(model, folder):
    model.save_pretrained(folder / "whole")
    assert "proj" in safe_open(folder / "whole" / "model.safetensors", "pt").metadata()["hemibit"]
    return load(folder / "whole")


def test_shards_without_a_manifest_are_refused(refusal, sharded, tmp_path):
    edit_json(sharded / "config.json", lambda config: config.pop("quantization_config"))
    edit_json(sharded / INDEX, lambda index: index.pop("metadata"))
    shard = next(sharded.glob("*.safetensors"))
    for path in (sharded, sharded / INDEX, shard):
        with pytest.raises(ValueError, match="without their recipes"):
            hb.load_(make(), path)
    assert "without their recipes" in refusal("convert", sharded, tmp_path / "again")
    assert "is a hemibit checkpoint" in refusal("table", shard, tmp_path / "rows.safetensors")


def test_transformers_refuses_the_codes_without_the_config(sharded):
    edit_json(sharded / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(RuntimeError, match="mismatch"):
        load(sharded)


def test_shards_that_each_hold_the_manifest_still_open(sharded, expected):
    """Version 0.1.0 wrote them so."""
    whole = read_json(sharded / INDEX)["metadata"]["hemibit"]
    for shard in sharded.glob("*.safetensors"):
        save_file({key: each.clone() for key, each in load_file(shard).items()}, shard, {"hemibit": whole})
    edit_json(sharded / INDEX, lambda index: index["metadata"].pop("hemibit"))
    (sharded / "config.json").unlink()
    hb.load_(model := make(), sharded)
    assert torch.equal(logits(model), logits(expected))
