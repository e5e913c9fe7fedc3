import gc
import multiprocessing
import shutil
import threading
from pathlib import Path

import pytest
import torch
from recommenders import batch_for, collection, float_collection
from reference import same_bits
from safetensors.torch import load_file, save_file

import hemibit as hb


@pytest.fixture
def path(tmp_path):
    hb.save(collection(), tmp_path / "tables.safetensors")
    return tmp_path / "tables.safetensors"


def mapped_file(tensor):
    """The file whose pages hold this tensor, as the system reports it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "".join(line.split(maxsplit=5)[5:])
    raise AssertionError("the tensor has no memory")


def loaded(path, **options):
    hb.load_(tables := float_collection().to("meta"), path, **options)
    return tables


def are_mapped(tables, path):
    return [mapped_file(bag.weight.rows) == str(path) for bag in tables]


@pytest.mark.parametrize(
    "make", [float_collection, lambda: float_collection().to("meta"), lambda: collection().to("meta")]
)
def test_tables_without_storage_are_mapped(path, make):
    with torch.inference_mode():
        hb.load_(tables := make(), path)
    assert all(are_mapped(tables, path))
    assert all(map(torch.equal, tables.state_dict().values(), loaded(path, mmap=False).state_dict().values()))
    assert all(are_mapped(tables.half(), path))
    assert tables(*batch_for(tables)).dtype == torch.float16
    tables.load_state_dict(collection().state_dict())


def test_a_file_without_a_lease_is_mapped_only_on_request(path):
    with path.open("r+b"):  # the system gives no lease on a file that is open for writing
        assert not any(are_mapped(loaded(path), path))
        assert all(are_mapped(loaded(path, mmap=True), path))


def test_other_tables_are_copied(path):
    assert not any(are_mapped(loaded(path, mmap=False), path))
    tables = collection()
    addresses = [bag.weight.rows.data_ptr() for bag in tables]
    hb.load_(tables, path)
    assert [bag.weight.rows.data_ptr() for bag in tables] == addresses


def test_a_write_reaches_neither_the_file_nor_another_model(path):
    contents, first, second = path.read_bytes(), loaded(path), loaded(path)
    batch = batch_for(first)
    before = second(*batch)
    first.load_state_dict((other := collection()).state_dict())
    assert same_bits(first(*batch), other(*batch))
    assert same_bits(second(*batch), before)
    assert path.read_bytes() == contents


def test_the_file_may_be_replaced_or_removed(path):
    tables, expected = loaded(path), loaded(path, mmap=False)
    batch = batch_for(tables)
    for replace in lambda: hb.save(tables, path), lambda: hb.save(collection(), path), path.unlink:
        replace()
        assert same_bits(tables(*batch), expected(*batch))


def test_the_file_may_be_written_over_in_place(path):
    tables, expected = loaded(path), loaded(path, mmap=False)
    for each in tables, expected:
        each["tags"].reset_parameters()
    hb.save(collection(), other := path.with_name("other.safetensors"))
    shutil.copyfile(other, path)
    batch = batch_for(tables)
    assert same_bits(tables(*batch), expected(*batch))
    assert path.read_bytes() == other.read_bytes()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_survives_truncation(path):
    tables, fork = loaded(path), multiprocessing.get_context("fork")
    rows = tables["items"].weight.rows.numpy()
    expected, barrier = rows.copy(), fork.Barrier(2, timeout=30)

    def serve():
        barrier.wait()
        barrier.wait()
        assert (rows == expected).all()

    (child := fork.Process(target=serve)).start()
    barrier.wait()
    path.write_bytes(b"")
    barrier.wait()
    child.join()
    assert child.exitcode == 0
    assert (rows == expected).all()


def test_a_model_that_is_dropped_lets_go_of_its_file(path):
    loaded(path)
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == f"hemibit: {path}":
            thread.join(30)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert path not in [each.resolve() for each in Path("/proc/self/fd").iterdir()]


def test_a_damaged_table_is_refused_before_any_change(path):
    state = load_file(path)
    state["ads.weight"][33, -4:] = 0xFF
    save_file(state, damaged := path.with_name("damaged.safetensors"))
    tables = float_collection()
    with pytest.raises(ValueError, match=r"'ads'.*row 33 is not finite"):
        hb.load_(tables, damaged)
    assert not any(isinstance(bag, hb.EmbeddingBag) for bag in tables)
