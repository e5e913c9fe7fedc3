"""The manual: its examples run, its links lead somewhere, and it names all that is public."""

import functools
import json
import re
import runpy
import shutil
import tomllib
import warnings
from contextlib import suppress
from xml.etree import ElementTree

import language_models
import numpy as np
import pytest
import torch
import torch.distributed as dist
import typer
from hub import GPT2, download_error
from manual import BLOCKS, PAGES, ROOT, SPANS
from safetensors.torch import save_file

import hemibit as hb
from hemibit import parallel
from hemibit.checkpoint import manifest
from hemibit.cli import app, main
from hemibit.console import progress
from hemibit.integrations.vllm.selection import DEFAULT, select
from hemibit.measure import machine

PROGRAM = typer.main.get_command(app)
HUB_MODEL = re.compile(r"\b(?:HuggingFaceTB|openai-community)/[\w.-]+")
NEEDS_GPU = re.compile(r'\.to\("cuda"|--(eager|profile|calibrate)\b|--shape llama')
LONG = re.compile(rf"bench |roofline --calibrate|compare (--shape llama|{HUB_MODEL.pattern})")
MODULES = (hb.compat, hb.fp8, hb.fpx, hb.hfp8, hb.roofline, hb.rowwise, hb.sparse, parallel)


def example(value, text, place):
    marks = [pytest.mark.gpu] * bool(NEEDS_GPU.search(text)) + [pytest.mark.hub] * bool(
        HUB_MODEL.search(text)
    )
    return pytest.param(value, marks=marks, id=place)


def blocks(wanted):
    return [example(block, block.text, block.place) for block in BLOCKS if wanted(block.language)]


def hemibit_arguments(words):
    """What a shell command gives to hemibit, also under a profiler; None if it runs something else."""
    return words[words.index("hemibit") + 1 :] if words[0] in ("hemibit", "ncu") else None


SHELL = [(block.place, words) for block in BLOCKS if block.language == "sh" for words in block.commands()]
CALLS = [(place, arguments) for place, words in SHELL if (arguments := hemibit_arguments(words))]
LONG_CALLS = [(place, arguments) for place, arguments in CALLS if LONG.match(" ".join(arguments))]
SESSIONS = {}
"""The other calls, by block: a block's later commands may read what its earlier ones wrote."""
for place, arguments in CALLS:
    if (place, arguments) not in LONG_CALLS:
        SESSIONS.setdefault(place, []).append(arguments)


def find_command(arguments):
    command = PROGRAM
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def all_commands(group=PROGRAM, path="hemibit"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from all_commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The files that the examples take for the reader's own."""
    path = tmp_path_factory.mktemp("stand_ins")
    language_models.make().save_pretrained(path / "my-model")
    assert main(["convert", str(path / "my-model"), str(path / "my-model-fp6")]) == 0
    (path / "notes.txt").write_text("The Moon goes round the Earth once a month. " * 3)
    np.save(path / "items.npy", torch.randn(100, 16).numpy())
    save_file({"tables.0.weight": torch.randn(100, 16)}, path / "model.safetensors")
    return path


@pytest.fixture
def workspace(stand_ins, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "workspace"))
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, "my-model")
        shutil.copy(path, "my-model-fp6")


@pytest.fixture
def one_rank(monkeypatch):
    """What torchrun sets up, for a single process on the CPU. test_parallel.py has several ranks."""
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def available_model(name):
    """The model of that name, or GPT-2 where the hub does not serve it."""
    if error := download_error(name):
        warnings.warn(f"{GPT2} stands in for a model of the examples: {error}", stacklevel=1)
        return available_model(GPT2)
    return name


def with_available_models(text):
    return HUB_MODEL.sub(lambda match: available_model(match[0]), text)


@pytest.mark.parametrize("block", blocks(lambda language: language == "python"))
def test_a_python_example_runs(block, workspace, request):
    source = with_available_models(block.text)
    if "WORLD_SIZE" in block.text:
        request.getfixturevalue("one_rank")
    exec(compile(source, block.place, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("calls", [example(calls, str(calls), place) for place, calls in SESSIONS.items()])
def test_a_block_of_commands_runs(calls, workspace, run):
    for arguments in calls:
        status, out, err = run(*map(with_available_models, arguments))
        assert (status, bool(out)) == (0, True), err


@pytest.mark.parametrize("arguments", [pytest.param(arguments, id=place) for place, arguments in LONG_CALLS])
def test_a_long_command_parses(arguments):
    command, rest = find_command(arguments)
    assert not hasattr(command, "commands")
    command.make_context("hemibit", list(rest))


class Started(BaseException):
    """Ends a command at its first line of progress, by when it has checked its options' values."""


@pytest.mark.parametrize("arguments", [example(words, " ".join(words), place) for place, words in LONG_CALLS])
def test_a_long_command_starts(arguments, workspace, monkeypatch):
    def stop(_):
        raise Started

    arguments = list(map(with_available_models, arguments))
    monkeypatch.setattr(progress, "note", stop)
    monkeypatch.setattr(machine, "free_memory", lambda _: 80 << 30)  # the examples are for a large card
    with suppress(Started):
        assert main(arguments) == 0  # some have no progress to report


@pytest.mark.parametrize(
    "words", [pytest.param(words, id=place) for place, words in SHELL if not hemibit_arguments(words)]
)
def test_a_build_command_names_what_exists(words):
    """Running these would build hemibit again, as `.ci/run` does."""
    line = " ".join(words)
    match words:
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["pip", "install", *_]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(re.findall(r"\[(\w+)\]", line)) <= set(project["optional-dependencies"])
        case ["vllm", "serve", _, *options]:  # tests/vllm starts engines in these ways
            given = dict(zip(options[::2], options[1::2], strict=True))
            assert given.pop("--quantization", manifest.METHOD) == manifest.METHOD
            select(json.loads(given.pop("--hf-overrides", "{}")).get("quantization_config", DEFAULT))
            assert given == {}
        case ["cmake", "-S", folder, *_]:
            assert (ROOT / folder / "CMakeLists.txt").is_file()
        case ["cmake", "--build" | "--install", folder, *_]:
            assert any(other[0] == "cmake" and ["-B", folder] == other[3:5] for _, other in SHELL)
        case [program, *_] if program.startswith("build/"):
            lists = [path for top in ("tools", "examples") for path in (ROOT / top).rglob("CMakeLists.txt")]
            assert any(f"add_executable({program.rpartition('/')[2]} " in path.read_text() for path in lists)
        case ["python", script, *_] | [script, *_] if script.startswith(("scripts/", "tools/")):
            text = (ROOT / script).read_text()
            assert [word for word in words if word.startswith("--") and word not in text] == []
        case _:
            pytest.fail(f"nothing checks the command {line!r}")


@pytest.mark.parametrize("block", blocks(lambda language: language not in ("python", "sh", "text")))
def test_a_sample_file_opens(block, tmp_path):
    path = tmp_path / f"sample.{block.language}"
    path.write_text(block.text)
    match block.language:
        case "json" if "hemibit_plan" in block.text:
            assert len(hb.Plan.load(path)) > 0
        case "json":
            assert manifest.recipes_in(json.loads(block.text), block.place)
        case "toml":
            assert hb.roofline.estimate(1, 4096, 4096, "fp6", str(path)).seconds > 0
        case "cmake":
            built = (ROOT / "examples/cpp/CMakeLists.txt").read_text().replace("on_cpu", "app")
            assert all(line.partition("#")[0].strip() in built for line in block.text.splitlines())
        case _:
            pytest.fail(f"nothing checks a block of {block.language!r}")


@pytest.mark.parametrize("page", PAGES.values(), ids=lambda page: page.path.name)
def test_links_resolve(page):
    assert len(set(page.anchors)) == len(page.anchors)
    for link in page.links:
        name, _, anchor = link.partition("#")
        target = (page.path.parent / name).resolve() if name else page.path
        assert target.exists(), link
        assert not anchor or anchor in PAGES[target].anchors, link


def test_the_readme_lists_every_page():
    readme, *pages = PAGES.values()
    assert [
        page.path.name for page in pages if f"(docs/{page.path.name})" not in readme.section("Docs")
    ] == []


def test_the_source_cites_pages_that_exist():
    files = [path for top in ("python", "src", "include") for path in (ROOT / top).rglob("*")]
    texts = [path.read_text() for path in files if path.suffix in (".py", ".hpp", ".cpp", ".cu", ".cuh")]
    cited = {name for text in texts for name in re.findall(r"docs/\w+\.md", text)}
    assert cited
    assert [name for name in cited if not (ROOT / name).exists()] == []


def test_what_the_text_names_exists():
    """Paths, `hb.` names, and commands with their flags, where they stand in a sentence or a table."""
    for span in SPANS:
        if re.fullmatch(r"(src|include|python|tests|scripts|examples|tools)/[\w./]*", span):
            assert (ROOT / span).exists(), span
        for name in re.findall(r"\bhb((?:\.\w+)+)", span):
            functools.reduce(getattr, name[1:].split("."), hb)
        if span.startswith("hemibit "):
            command, rest = find_command(span.split()[1:])
            assert not hasattr(command, "commands") or rest in ([], ["SUITE"], ["--version"]), span
            assert {word for word in rest if word.startswith("--")} <= flags_of(command) | {"--help"}, span


def test_every_public_name_is_documented():
    named = {name for span in SPANS for name in re.findall(r"\bhb\.(\w+)", span)}
    assert {*hb.__all__, "HemibitConfig"} - named == set()
    for module in MODULES:
        short = module.__name__.rpartition(".")[2]
        pages = [page for page in PAGES.values() if re.search(rf"`(hb|hemibit)\.{short}\b", page.text)]
        words = {word for page in pages for span in page.spans for word in re.findall(r"\w+", span)}
        assert set(module.__all__) - words == set(), short


@pytest.mark.parametrize(("name", "command"), [pytest.param(*pair, id=pair[0]) for pair in all_commands()])
def test_every_command_and_option_is_documented(name, command):
    page = PAGES[ROOT / "docs/commands.md"]
    assert f"`{name}" in page.text
    text = page.text.partition("\n## ")[0] + page.section(name.split()[1])
    documented = set(re.findall(r"--[\w-]+", text))
    options = [parameter.opts for parameter in command.params if parameter.opts[0].startswith("--")]
    assert [flags for flags in options if documented.isdisjoint(flags)] == []


def test_the_chart_shows_the_current_figures(needs, tmp_path):
    needs("matplotlib")
    script = runpy.run_path(str(ROOT / "scripts/draw_speedups.py"))
    script["draw"](PAGES[ROOT / "docs/performance.md"].text, tmp_path / "new.svg")
    new, committed = (
        ElementTree.parse(path).find(".//{*}description").text
        for path in (tmp_path / "new.svg", ROOT / "docs/speedups.svg")
    )
    assert committed == new, "run python scripts/draw_speedups.py"
