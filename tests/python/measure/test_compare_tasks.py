"""`hemibit compare` and `roofline` for models that are not causal language models."""

import architectures
import pytest
import torch
import transformers

import hemibit as hb
from hemibit.measure import timer

TEXT = "A short text to measure on."


@pytest.fixture
def saved(folder, tmp_path):
    """Saves a tiny model of an architecture, with the tokenizer of `folder`."""

    def save(model):
        model.save_pretrained(path := tmp_path / "model")
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(path)
        return path

    return save


@pytest.fixture
def compare(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return ("compare", "--device", "cpu", "--text", tmp_path / "text")


def picture_processor(needs):
    needs("PIL")
    return transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})


SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 32, "patch_size": 16}


@torch.no_grad()
def test_the_distance_matches_its_definition(run_json, saved, compare):
    model = transformers.BertModel(
        transformers.BertConfig(**SMALL, vocab_size=256, initializer_range=0.2)
    ).eval()
    path = saved(model)
    ids = transformers.AutoTokenizer.from_pretrained(path)(TEXT, return_tensors="pt").input_ids
    before = model(ids).last_hidden_state
    hb.quantize_(model, "e2m1")
    expected = (model(ids).last_hidden_state - before).norm() / before.norm()
    original, converted = run_json(*compare, path, "--recipes", "e2m1")["variants"]
    assert (original["distance"], converted["quality"]) == (0, None)
    assert converted["distance"] == pytest.approx(float(expected), rel=1e-4)
    assert converted["pass_seconds"] > 0


@pytest.mark.parametrize("name", ["distilbert", "t5", "bart"])
def test_encoders_and_sequence_to_sequence_models(run, run_json, refusal, saved, compare, tmp_path, name):
    path = saved(architectures.build(name)[0])
    run_json("convert", path, out := tmp_path / "out", "--recipe", "e2m1")
    _, fine, coarse, stored = run_json(*compare, path, out, "--recipes", "fp8-a16,e2m1", "--no-speed")[
        "variants"
    ]
    assert 0 < fine["distance"] < coarse["distance"] == stored["distance"]
    layers = sum(row["layers"] for row in run_json("roofline", path, "--tokens", 1)["rows"])
    assert layers == coarse["conversion"]["layers"]
    text = run(*compare, path, "--recipes", "fp6")[1]
    assert ["distance" in text, "One eager pass" in text, "perplexity" in text] == [True, True, False]
    assert "not a causal language model" in refusal("generate", path, "a")


def test_an_image_encoder(run_json, needs, tmp_path, compare):
    transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)).save_pretrained(tmp_path / "vit")
    picture_processor(needs).save_pretrained(tmp_path / "vit")
    result = run_json(*compare, tmp_path / "vit", "--recipes", "e2m1")
    assert not result["random_weights"]
    assert result["variants"][1]["distance"] > 0


def test_a_vision_language_model_has_a_perplexity_and_a_distance(run, run_json, needs, saved, compare):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**SMALL, vocab_size=257),
        image_token_index=256,
        vision_feature_layer=-1,
    )
    path = saved(transformers.LlavaForConditionalGeneration(config))
    command = (*compare, path, "--recipes", "e2m1", "--only", "*vision*")
    assert "the vision layers are not measured" in run(*command, "--no-speed")[2]

    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    options = {
        "patch_size": 16,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    transformers.LlavaProcessor(picture_processor(needs), tokenizer, **options).save_pretrained(path)
    _, converted = run_json(*command)["variants"]
    assert converted["quality"]["kl"] == 0 < converted["distance"]  # only the picture reaches those layers
    assert converted["decode_tokens_per_s"] > 0
    assert run_json("generate", path, "a", "--max-new-tokens", 2, "--device", "cpu")["new_tokens"] > 0
    assert run_json("roofline", path, "--skip", "*vision*", "--tokens", 1)["rows"]


def test_no_speed_times_nothing(run, folder, compare, monkeypatch):
    for name in ("elapsed_us", "long_call_time"):
        monkeypatch.setattr(timer, name, lambda *_: pytest.fail("something was timed"))
    status, out, _ = run(*compare, folder, "--recipes", "fp6", "--no-speed")
    assert (status, "perplexity" in out, "speed-up" in out) == (0, True, False)
