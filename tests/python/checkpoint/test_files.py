"""The streaming safetensors reader and writer, and files that appear whole or not at all."""

import errno

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hemibit._atomic import new_file, new_folder
from hemibit.checkpoint.tensor_files import read_header, writing


@pytest.fixture
def tensors():
    return {
        "bytes": torch.randint(256, (3, 5), dtype=torch.uint8),
        "matrix": torch.randn(7, 12).bfloat16(),
        "stack": torch.randn(4, 3, 2),
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
        "flags": torch.tensor([True, False]),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(4, 0),
    }


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(a.double(), b.double())


def test_reads_what_the_library_wrote(tmp_path, tensors):
    save_file(tensors, tmp_path / "a", {"k": "v"})
    header = read_header(tmp_path / "a")
    assert header.metadata == {"k": "v"}
    assert header.tensors.keys() == tensors.keys()
    for name, stored in header.tensors.items():
        assert same(stored.read(), tensors[name])
    for name in ("matrix", "stack"):
        stored = header.tensors[name]
        assert same(stored.read(slice(1, 3)), tensors[name][1:3])
        assert same(stored.read(slice(2, 99), slice(1, 2)), tensors[name][2:, 1:2])
        assert same(torch.cat(list(stored.chunks(50))), tensors[name])
        assert max(chunk.nbytes for chunk in stored.chunks(50)) == 48


def test_the_library_reads_what_was_written_in_chunks(tmp_path, tensors):
    tensors["transposed"] = torch.randn(4, 6).t()
    with writing(tmp_path / "a", {name: t.to("meta") for name, t in tensors.items()}, {"k": "v"}) as out:
        out.write("matrix", tensors["matrix"][:2])
        for name, tensor in tensors.items():
            out.write(name, tensor[2:] if name == "matrix" else tensor)
    loaded = load_file(tmp_path / "a")
    assert all(same(loaded[name], tensor) for name, tensor in tensors.items())
    assert safe_open(tmp_path / "a", "pt").metadata() == {"k": "v"}
    assert all(t.offset % t.dtype.itemsize == 0 for t in read_header(tmp_path / "a").tensors.values())


@pytest.mark.parametrize("chunk", [torch.zeros(3), torch.zeros(5), torch.zeros(4, dtype=torch.int32)])
def test_the_writer_holds_to_its_layout(tmp_path, chunk):
    with pytest.raises(RuntimeError, match=r"^t "), writing(tmp_path / "a", {"t": torch.zeros(4)}) as out:
        out.write("t", chunk)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"PK\x03\x04" + bytes(99), "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, tensors, damage, words):
    path = tmp_path / "bad.safetensors"
    save_file(tensors, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"bad.safetensors .*{words}"):
        read_header(path)


def test_a_file_that_shrinks_after_its_header_was_read(tmp_path):
    save_file({"t": torch.zeros(64)}, tmp_path / "a")
    stored = read_header(tmp_path / "a").tensors["t"]
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-4])
    with pytest.raises(ValueError, match="ends inside t"):
        stored.read()


def test_a_file_is_replaced_only_by_a_whole_one(tmp_path):
    path, link = tmp_path / "a", tmp_path / "link"
    path.write_text("old")
    path.chmod(0o640)
    link.symlink_to(path)
    with pytest.raises(OSError, match=r"cannot write .*link: full"), new_file(link):
        raise OSError(errno.ENOSPC, "full")
    assert path.read_text() == "old"
    with new_file(link) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)
    assert sorted(tmp_path.iterdir()) == [path, link]
    with pytest.raises(OSError, match=r"cannot write .*b: No such file"), new_file(tmp_path / "no" / "b"):
        pass


def test_a_folder_appears_whole_and_replaces_nothing(tmp_path):
    path = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt), new_folder(path):
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())
    with new_folder(path) as draft:
        (draft / "a").write_text("a")
        assert not path.exists()
    with pytest.raises(FileExistsError, match="exists already"), new_folder(path):
        pass
    assert (path / "a").read_text() == "a"
