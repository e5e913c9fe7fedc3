"""`--calibrate`, in the commands that have it."""

import json
import random
import shutil
import string

import pytest
import torch
from language_models import edit_tensors, load, make
from transformers import AutoTokenizer

import hemibit as hb
from hemibit.checkpoint.reader import open_checkpoint
from hemibit.integrations.transformers.calibration_text import batches_of, read_documents
from hemibit.integrations.transformers.config import meta_model, read_config
from hemibit.integrations.transformers.skeleton import Skeleton
from hemibit.integrations.transformers.streaming import streaming_model

TEXT = "".join(random.Random(0).choices(string.ascii_letters + string.digits + " .,\n", k=3000)).strip()


@pytest.fixture
def notes(tmp_path):
    (path := tmp_path / "notes.txt").write_text(TEXT)
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def saved(kind, folder, **changes):
    make(kind, torch.float32, **changes).save_pretrained(path := folder.with_name(kind))
    for each in folder.glob("tokenizer*"):
        shutil.copy(each, path)
    return path


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
@pytest.mark.parametrize("recipe", ["6bit", "int4-g32-zp"])
def test_a_checkpoint_gets_the_codes_that_the_model_in_memory_gets(
    run_json, folder, notes, out, kind, recipe
):
    source = saved(kind, folder)
    report = run_json("convert", source, out, "--recipe", recipe, "--calibrate", notes, "--device", "cpu")
    assert all(layer["calibrated"] for layer in report["converted"])
    assert {path.name for path in out.iterdir()} == {path.name for path in source.iterdir()}
    model = load(source)
    batches = batches_of(model, AutoTokenizer.from_pretrained(source), read_documents(notes))
    hb.quantize_(model, recipe, calibration=batches)
    torch.testing.assert_close(load(out).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_only_the_block_that_is_running_is_in_memory(folder):
    source = saved("llama", folder, num_hidden_layers=4, tie_word_embeddings=True)
    skeleton = Skeleton(meta_model(read_config(source / "config.json", "llama")))
    model = streaming_model(skeleton, skeleton.place(open_checkpoint(source)), torch.device("cpu"))
    loaded = []
    for block in model.model.layers:
        block.mlp.register_forward_hook(
            lambda *_: loaded.append([not each.mlp.up_proj.weight.is_meta for each in model.model.layers])
        )
    tokens = torch.randint(256, (2, 9))
    assert torch.equal(model(tokens).logits, load(source)(tokens).logits)
    assert loaded == torch.eye(4).bool().tolist()


def test_without_a_file_the_model_writes_the_same_text_each_time(run_json, folder, tmp_path):
    for name in "a", "b":
        report = run_json("convert", folder, tmp_path / name, "--calibrate")
        assert all(layer["calibrated"] for layer in report["converted"])
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_json_lines_hold_texts_or_chats(folder, tmp_path):
    chat = [{"role": "user", "content": "c\u2028"}]
    records = "a", {"text": "b", "id": 1}, {"messages": chat}, chat
    lines = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in records)
    (path := tmp_path / "data.JSONL").write_bytes(lines.encode("utf-8-sig"))
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    with pytest.raises(ValueError, match="no chat template"):
        batches_of(model, tokenizer, read_documents(path))
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    (batch,) = batches_of(model, tokenizer, read_documents(path))
    assert tokenizer.decode(batch["input_ids"][0]) == "ab" + 2 * "<user>c\u2028"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('"a"\n{"text": ', "line 2, is not valid JSON"),
        ('{"prompt": "a"}', 'line 1, must have a "text"'),
        ("", "no text"),
    ],
)
def test_a_bad_file_is_refused(refusal, folder, tmp_path, out, content, message):
    (path := tmp_path / "data.jsonl").write_text(content)
    assert message in refusal("convert", folder, out, "--calibrate", path)


def test_too_little_text_is_reported(run, folder, notes, out):
    notes.write_text("Too short.")
    status, printed, _ = run("convert", folder, out, "--calibrate", notes)
    assert status == 0
    assert "Rounded to nearest, without calibration, as it saw fewer tokens" in printed


def test_a_failure_leaves_no_folder(refusal, run_json, folder, notes, out, tmp_path):
    run_json("convert", folder, tmp_path / "done")
    assert "needs the original weights" in refusal("convert", tmp_path / "done", out, "--calibrate", notes)
    assert "only --calibrate" in refusal("convert", folder, out, "--device", "cpu")
    edit_tensors(folder / "model.safetensors", lambda t: t["transformer.h.1.ln_2.bias"].fill_(torch.nan))
    before = set(tmp_path.iterdir())
    assert "layer 'transformer.h.1.mlp.c_fc': its input holds NaN" in refusal(
        "convert", folder, out, "--calibrate", notes
    )
    assert set(tmp_path.iterdir()) == before


def test_compare_measures_both_roundings_and_draws_them(needs, run_json, folder, notes, tmp_path):
    needs("matplotlib")
    options = "--recipes", "e2m1", "--no-speed", "--text", notes, "--plot", tmp_path / "kl.svg"
    _, nearest, calibrated = run_json("compare", folder, *options, "--calibrate", notes)["variants"]
    assert (nearest["recipe"], calibrated["recipe"]) == ("e2m1", "e2m1 calibrated")
    assert calibrated["quality"]["kl"] < nearest["quality"]["kl"]
    assert 4 < nearest["bits_per_weight"] == calibrated["bits_per_weight"] < 4.5
    assert all(word in (tmp_path / "kl.svg").read_text() for word in ("e2m1", "nearest", "calibrated"))


def test_a_calibrated_plan_has_the_kl_of_the_calibrated_checkpoint(
    run, run_json, folder, notes, out, tmp_path
):
    text, plan = ("--text", notes), tmp_path / "plan.json"
    made = run_json(
        "plan", folder, "--max-kl", 1, "--recipes", "e2m1", *text, "--calibrate", notes, "-o", plan
    )
    run_json("convert", folder, out, "--recipe", plan, "--calibrate", notes)
    measured = run_json("compare", folder, out, *text, "--no-speed")["variants"][1]["quality"]["kl"]
    assert 0 < measured == pytest.approx(made["outcome"]["kl"], rel=1e-3)
    assert "made for calibrated weights" in run("convert", folder, tmp_path / "nearest", "--recipe", plan)[2]
