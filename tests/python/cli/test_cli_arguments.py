"""How the commands read names, paths and revisions."""

import shutil
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import constants, errors
from language_models import edit_json

import hemibit as hb
from hemibit._atomic import new_folder


def test_version(run):
    assert run("--version") == (0, f"hemibit {version('hemibit')}\n", "")


def test_names_in_any_letter_case(run_json):
    words = "roofline tiny --device h200 --recipes fp6,e2m3"
    assert run_json(*words.split()) == run_json(*(w if w[0] in "r-" else w.upper() for w in words.split()))
    assert hb.roofline.estimate(1, 64, 64, "BF16", "H100").speedup == 1


def test_a_tilde_in_every_path(run_json, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = f"~/{folder.name}"
    (tmp_path / "text").write_text("A short text.")
    np.save(tmp_path / "a.npy", np.ones((2, 8), np.float32))
    run_json("table", "~/a.npy", "~/b.npy")
    run_json("roofline", "--figures", "--outfile=~/card.toml")
    run_json("roofline", model, "--device=~/card.toml", "--outfile=~/rows.csv")
    run_json("plan", model, "--max-kl=1", "--recipes=fp6", "--text=~/text", "--device=CPU", "-o", "~/a.json")
    hb.Plan({"*": "fp6"}).save("~/b.json")
    run_json("convert", model, "~/out", "--recipe=~/b.json", "--format=Hemibit")
    written = {"b.npy", "card.toml", "rows.csv", "a.json", "b.json", "out"}
    assert written <= {path.name for path in tmp_path.iterdir()}


def test_an_existing_folder_is_filled_and_never_replaced(run_json, folder, tmp_path):
    """A mount point cannot be replaced."""
    (out := tmp_path / "out").mkdir()
    (out / "lost+found").mkdir()
    inode = out.stat().st_ino
    run_json("convert", folder, out)
    assert out.stat().st_ino == inode
    assert {path.name for path in out.iterdir()} == {"lost+found", *(path.name for path in folder.iterdir())}


def test_a_folder_that_cannot_be_filled_is_left_empty(tmp_path, monkeypatch):
    rename, seen = Path.rename, []

    def interrupted(path, target):
        if path.name == "a":
            seen.extend(each.name for each in tmp_path.glob("?"))
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path, last="a") as draft:  # noqa: PT012
        for name in "abc":
            (draft / name).touch()
    assert (sorted(seen), list(tmp_path.iterdir())) == (["b", "c"], [])


@pytest.fixture
def hub_answers(monkeypatch, tmp_path):
    """Makes the hub answer with an error, and gives the folder of `our/model` in an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def answer(error):
        monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", Mock(side_effect=error))
        return tmp_path / "cache" / "models--our--model"

    return answer


def test_a_revision_chooses_the_config_and_the_weights(run_json, refusal, hub_answers, folder, tmp_path):
    cached = hub_answers(TimeoutError)
    (cached / "refs").mkdir(parents=True)
    for name, commit, depth in (("main", "0" * 40, 2), ("v1", "1" * 40, 1)):
        shutil.copytree(folder, snapshot := cached / "snapshots" / commit)
        edit_json(snapshot / "config.json", lambda config, depth=depth: config.update(n_layer=depth))
        (cached / "refs" / name).write_text(commit)
    assert run_json("roofline", "our/model")["rows"][0]["layers"] == 2
    assert run_json("roofline", "our/model", "--revision", "v1")["rows"][0]["layers"] == 1
    assert len(run_json("convert", "our/model", tmp_path / "out", "--revision", "v1")["converted"]) == 4
    assert "is a folder" in refusal("roofline", folder, "--revision", "v1")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated; accept its terms"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_the_hubs_refusals_are_explained(refusal, hub_answers, kind, message):
    hub_answers(kind("refused", response=Mock(status_code=403, headers={})))
    assert message in refusal("roofline", "our/model", "--revision", "v9")
