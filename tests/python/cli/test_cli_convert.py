"""`hemibit convert`, `hemibit generate`, and `hemibit compare` on what they make."""

import itertools
import json
import os
import resource
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from language_models import edit_json, edit_tensors, load, logits, make
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer, LlavaConfig

import hemibit as hb
from hemibit.checkpoint import tensor_files
from hemibit.integrations.transformers import folder as converting
from hemibit.integrations.transformers import hub

UP = "model.layers.1.mlp.up_proj"
CPU = ("--device", "cpu")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def dense(tmp_path):
    make().save_pretrained(tmp_path / "dense", max_shard_size="60KB")
    return tmp_path / "dense"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [*itertools.product(("llama", "gpt2", "gpt_neox", "mixtral"), ("fp6", "fp8")), ("llama", "int4-rows")],
)
def test_a_converted_folder_is_the_quantized_model(run_json, tmp_path, out, kind, recipe):
    make(kind).save_pretrained(tmp_path / "dense", max_shard_size="60KB")
    result = run_json("convert", tmp_path / "dense", out, "--recipe", recipe)
    expected = load(tmp_path / "dense")
    report = hb.quantize_(expected, recipe)
    assert torch.equal(logits(load(out)), logits(expected))
    assert torch.equal(logits(load(out, dtype=torch.float32)), logits(load_as_fp32(expected, tmp_path)))
    assert [(c["name"], c["error"]) for c in result["converted"]] == [
        (c.name, c.error) for c in report.converted
    ]
    assert [(s["name"], s["bytes"]) for s in result["skipped"]] == [(s.name, s.bytes) for s in report.skipped]


def load_as_fp32(model, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    return load(tmp_path / "saved", dtype=torch.float32)


def test_a_disk_without_room_is_refused_before_the_work(refusal, monkeypatch, dense, out):
    monkeypatch.setattr("shutil.disk_usage", Mock(return_value=Mock(free=700)))
    assert refusal("convert", dense, out).endswith("and 700 B are free")
    assert list(out.parent.iterdir()) == [dense]


def test_stacked_experts_are_listed_with_their_size(run, tmp_path, out):
    make("mixtral").save_pretrained(tmp_path / "dense")
    status, text, _ = run("convert", tmp_path / "dense", out)
    (line,) = (line for line in text.splitlines() if "layers.1.mlp.experts.down_proj" in line)
    assert (status, line.split()[1:6]) == (0, ["[4,", "64,", "96]", "48.00", "KiB"])


def test_keys_without_the_prefix_and_unused_tensors(run_json, folder, out):
    """As in the original GPT-2."""
    expected = load(folder)
    hb.quantize_(expected, "6bit")

    def strip(tensors):
        for key in list(tensors):
            tensors[key.removeprefix("transformer.")] = tensors.pop(key)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8)

    edit_tensors(folder / "model.safetensors", strip)
    assert run_json("convert", folder, out)["skipped"][-1]["name"] == "h.0.attn.bias"
    assert torch.equal(logits(load(out)), logits(expected))
    hb.load_(filled := load(folder), out)
    assert torch.equal(logits(filled), logits(expected))
    assert load_file(out / "model.safetensors")["h.0.attn.bias"].all()
    assert isinstance(AutoModel.from_pretrained(out).h[0].mlp.c_fc, hb.Linear)


def test_the_small_files_are_copied_and_the_source_is_left_alone(run_json, folder, out):
    (folder / "LICENSE").write_text("terms")
    (folder / "pytorch_model.bin").write_text("not to be opened")
    before = contents(folder)
    run_json("convert", folder, out / "deeper")
    after = contents(out / "deeper")
    assert contents(folder) == before
    assert after.keys() == before.keys() - {"pytorch_model.bin"}
    assert {name for name in after if after[name] != before[name]} == {"config.json", "model.safetensors"}
    config = json.loads(after["config.json"])
    assert config.pop("quantization_config")["layers"]["transformer.h.0.mlp.c_fc"] == "e2m3"
    assert config == json.loads(before["config.json"])


def test_a_plan_and_converting_again(run_json, refusal, dense, out, tmp_path):
    plan = hb.Plan({UP: "fp8", "model.layers.0.mlp.up_proj": "e2m3", "lm_head": "original"})
    plan.save(tmp_path / "Plan.json")
    run_json("convert", dense, out, "--recipe", tmp_path / "Plan.json")
    expected = load(dense)
    hb.quantize_(expected, plan)
    assert torch.equal(logits(load(out)), logits(expected))
    assert "a second time" in refusal("convert", out, tmp_path / "again", "--recipe", "fp8")
    again = run_json("convert", out, tmp_path / "again", "--recipe", "fp8", "--requantize")["converted"]
    assert [layer["name"] for layer in again if layer["error"] == 0] == [UP]
    hb.Plan({"model.layers.7.mlp.up_proj": "fp6"}).save(tmp_path / "Plan.json")
    assert "no such layer" in refusal("convert", dense, tmp_path / "x", "--recipe", tmp_path / "Plan.json")


def test_large_tensors_that_are_only_copied_are_never_read_whole(run_json, dense, out, monkeypatch):
    monkeypatch.setattr(tensor_files.StoredTensor.chunks, "__defaults__", (1024,))
    write = Mock(wraps=tensor_files.Writer.write)
    monkeypatch.setattr(tensor_files.Writer, "write", lambda *args: write(*args))
    run_json("convert", dense, out)
    assert [c.args[2].nbytes for c in write.call_args_list if c.args[1] == "lm_head.weight"] == [1024] * 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("transformer.h.1.mlp.c_fc.weight"), "lacks transformer.h.1.mlp.c_fc.weight"),
        (lambda t: t.pop("transformer.ln_f.bias"), "lacks transformer.ln_f.bias"),
        (lambda t: t.update({"transformer.ln_f.bias": torch.ones(3)}), "transformer.ln_f.bias as"),
        (lambda t: t["transformer.h.1.mlp.c_fc.weight"].fill_(torch.nan), "'transformer.h.1.mlp.c_fc'"),
    ],
)
def test_a_damaged_source_leaves_nothing(refusal, folder, out, change, message):
    edit_tensors(folder / "model.safetensors", change)
    assert message in refusal("convert", folder, out)
    assert list(out.parent.iterdir()) == [folder]


def test_bad_shards_and_foreign_code_are_refused(refusal, dense, out):
    shard = sorted(dense.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard.name} is truncated" in refusal("convert", dense, out)
    shard.unlink()
    assert f"{shard.name}: no such file" in refusal("convert", dense, out)
    edit_json(
        dense / "model.safetensors.index.json", lambda index: index["weight_map"].update(a="../a.safetensors")
    )
    for command in (("convert", dense, out), ("generate", dense, "a")):
        assert "outside its folder" in refusal(*command)
    (dense / "own.py").write_text("raise SystemExit('this must not run')")
    edit_json(
        dense / "config.json", lambda c: c.update(model_type="own", auto_map={"AutoConfig": "own.Config"})
    )
    assert "code of its own" in refusal("convert", dense, out)


def test_no_command_opens_a_pickle_or_fetches_a_kernel(refusal, folder, out):
    commands = [("convert", folder, out), ("generate", folder, "a", *CPU), ("compare", folder, *CPU)]
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    for changes, message in (
        ({}, "pickles"),
        ({"transformers_weights": "adapter_model.bin"}, "keeps its weights in"),
        ({"attn_implementation": "someone/kernel"}, "code of 'someone/kernel'"),
    ):
        edit_json(folder / "config.json", lambda config, changes=changes: config.update(changes))
        for command in commands:
            assert message in refusal(*command)


def test_an_existing_output_is_never_touched(refusal, dense, out):
    before = contents(dense)
    for target in (dense, dense / "config.json", dense.parent):
        assert "exists already" in refusal("convert", dense, target)
    assert contents(dense) == before


def test_a_full_disk_leaves_nothing(refusal, dense, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        line = refusal("convert", dense, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {out}: File too large" in line
    assert list(out.parent.iterdir()) == [dense]


def test_a_killed_run_leaves_nothing(run, dense, out, monkeypatch):
    def kill(_, draft, __):
        assert not out.exists()
        assert not (draft / "config.json").exists()
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(converting, "_copy_other_files", kill)
    with pytest.raises(SystemExit, match="143"):
        run("convert", dense, out)
    assert list(out.parent.iterdir()) == [dense]


def test_generate_gives_the_models_own_text(run, run_json, folder, out):
    run_json("convert", folder, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    tokens = load(out).generate(torch.tensor([tokenizer.encode("Hi there")]), max_new_tokens=9)
    for source in ((out,), ("--recipe", "6bit", folder)):
        result = run_json("generate", *source, "Hi there", "--max-new-tokens", 9, *CPU)
        assert result["text"] == tokenizer.decode(tokens[0, 8:])
        assert (result["recipes"], result["prompt_tokens"], result["new_tokens"]) == ("e2m3", 8, 9)
    status, _, err = run("generate", folder, "Hi there", *CPU)
    assert status == 0
    assert err.splitlines()[-1].startswith("56 tokens from original weights")  # the context is 64
    assert err.endswith("tokens/s\n")


def test_sampling_is_repeatable_and_cannot_drive_the_terminal(run, run_json, folder):
    command = ("generate", folder, "a", "--temperature", 5, *CPU, "--seed")
    first, again, other = (run_json(*command, seed)["text"] for seed in (1, 1, 2))
    assert first == again != other
    controls = set(map(chr, range(32))) - set("\n\t")
    assert controls & set(first)
    assert not controls & set(run(*command, 1)[1])


def test_a_chat_template_is_used_unless_raw(run_json, folder):
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    command = ("generate", folder, "abc", "--max-new-tokens", 1, *CPU)
    assert [run_json(*command, *flag)["prompt_tokens"] for flag in ((), ("--raw",))] == [5, 3]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("",), "empty"),
        (("a" * 64,), "context is 64"),
        (("\udcff",), "UTF-8"),
        (("a", "--max-new-tokens", 0), "--max-new-tokens"),
        (("a", "--temperature", "nan"), "--temperature"),
        (("a", "--recipe", "none.json"), "none.json"),
    ],
)
def test_generate_refuses(refusal, folder, args, message):
    assert message in refusal("generate", folder, *args, *CPU)


def test_compare_takes_converted_folders_and_plans(run, run_json, refusal, folder, out, tmp_path):
    (tmp_path / "text").write_text("A short text to measure on.")
    options = ("--text", tmp_path / "text", *CPU)
    run_json("convert", folder, out, "--recipe", "e2m1")
    hb.Plan({"transformer.h.0.mlp.c_fc": "e2m1"}).save(plan := tmp_path / "Plan.json")
    variants = run_json("compare", folder, out, "--recipes", f"e2m1,{plan}", *options)["variants"]
    _, direct, planned, converted = variants
    assert [variant["recipe"] for variant in variants] == ["original", "e2m1", str(plan), str(out)]
    assert (converted["quality"], converted["bytes"]) == (direct["quality"], direct["bytes"])
    assert planned["conversion"]["layers"] == 1

    status, text, _ = run("compare", out, *options)
    assert status == 0
    assert f"{direct['quality']['perplexity']:.2f}" in text
    assert "KL" not in text
    assert "needs the original" in refusal("compare", out, "--recipes", "fp6", *options)
    edit_tensors(out / "model.safetensors", lambda tensors: tensors["transformer.wte.weight"].mul_(2))
    assert "another model" in refusal("compare", folder, out, *options)


def test_subfolders_are_copied_and_what_is_dropped_is_named(run, folder):
    needed = ["1_Pooling/config.json", "2_Dense/model.safetensors", "adapter.eng.safetensors", "spk_dict.pt"]
    dropped = ["onnx/model.onnx", "original/params.json", "model.fp16.safetensors", "optimizer.pt"]
    for name in (*needed, *dropped, ".git/config"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    assert run("convert", folder, folder / "first")[0] == 0
    status, _, err = run("convert", folder, out := folder / "second")
    assert status == 0
    assert all((out / name).read_text() == name for name in needed)
    assert all(name in err and not (out / name).exists() for name in (*dropped, "first"))
    assert not (out / ".git").exists()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        (".cache/huggingface/download/a.incomplete", Path.touch, "half downloaded"),
        (
            "vocab.model",
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "lfs pull",
        ),
        ("merges.txt", lambda path: path.symlink_to("../blobs/missing"), "a link to nothing"),
    ],
)
def test_a_half_downloaded_folder_is_refused(refusal, folder, out, name, write, message):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    write(folder / name)
    assert message in refusal("convert", folder, out)
    assert not out.exists()


def test_a_cached_model_without_its_tokenizer_is_refused(refusal, monkeypatch, dense, out):
    monkeypatch.setattr(hub, "_is_local", lambda *_: True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: str(dense / "config.json"))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: str(dense / "config.json"))
    assert "half downloaded" in refusal("convert", "someone/model", out)


@pytest.mark.parametrize(
    "changes",
    [
        lambda config: config["text_config"].update(attn_implementation="someone/kernel"),
        lambda config: config["vision_config"].update(_attn_implementation_internal="someone/kernel"),
        lambda config: config.update(attn_implementation={"text_config": "someone/kernel"}),
    ],
)
def test_a_kernel_that_a_part_of_the_model_asks_for_is_refused(tmp_path, changes):
    LlavaConfig().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", changes)
    try:
        config = hub.Location(str(tmp_path)).config
    except ValueError as error:
        assert "code of 'someone/kernel'" in str(error)  # noqa: PT017, as transformers may drop the setting
    else:
        assert {config.text_config._attn_implementation, config.vision_config._attn_implementation} == {None}


def test_a_recipe_that_no_layer_of_a_quantized_model_takes_is_refused(refusal, tmp_path):
    hb.quantize_(model := make(tie_word_embeddings=True), "fp6")
    model.save_pretrained(tmp_path / "fp6")
    assert "tied" in refusal("convert", tmp_path / "fp6", tmp_path / "out", "--recipe", "int8-rows")
