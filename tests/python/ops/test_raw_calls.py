"""Each argument of a valid raw call is changed in turn. The call must refuse, or stay within its tensors."""

import pytest
import torch
from catalogue.inputs import laid_out
from guarded import Guarded
from raw_calls import TENSOR_OPERATORS, calls_of, ops, tensorless_calls
from reference import same_bits
from torch.utils._pytree import tree_flatten, tree_unflatten

import hemibit as hb
from hemibit import rowwise

pytestmark = pytest.mark.timeout(120, method="thread")

NEVER_VALID = [-2, -(2**63), 2**31, 2**63 - 1]


def tensor_changes(name, tensor, call):
    """Triples of a description, another value, and whether the call must refuse it."""
    # Offsets on a GPU cannot be read in time to refuse them.
    is_unread = tensor.is_cuda and call.name.startswith("dequantize_mixed")
    for axis in (0, -1):
        shorter = tensor.narrow(axis, 0, tensor.shape[axis] - 1).contiguous()
        yield f"one short along {axis}", shorter, f"{name}:{axis}" not in call.free.split() and not is_unread
        yield f"empty along {axis}", tensor.narrow(axis, 0, 0), False
    yield "twice as long", torch.cat([tensor.view(torch.uint8)] * 2, -1).view(tensor.dtype), False
    yield "a scalar", tensor.flatten()[0], False
    yield "flat", tensor.flatten(), False
    yield "of a higher rank", tensor.unsqueeze(0), False
    yield "expanded", tensor[:1].expand_as(tensor), False
    for layout in ({"offset": 1}, {"gap": 1}, {"step": 2}, {"transposed": True}):
        yield layout, laid_out(tensor, **layout), False
    noise = torch.randint_like(tensor.view(torch.uint8), 256)
    yield "noise", noise.view(tensor.dtype), False
    for dtype in (torch.float64, torch.int16, torch.bool, torch.uint8, torch.float16, torch.int32):
        is_foreign = dtype in (torch.float64, torch.int16, torch.bool)
        yield dtype, torch.zeros_like(tensor, dtype=dtype), is_foreign
    if sum(isinstance(argument, torch.Tensor) for argument in call.arguments) > 1:
        yield "without data", tensor.to("meta"), True
        if tensor.is_cuda and not (is_unread and name == "offsets"):
            yield "on the CPU", tensor.cpu(), True


def changes(name, value, call):
    if isinstance(value, torch.Tensor):
        yield from tensor_changes(name, value.detach(), call)
    elif isinstance(value, bool):
        yield "the opposite", not value, False
    elif isinstance(value, int):
        for other in sorted(
            {-1, 0, 1, 2, 3, 5, 7, 8, 9, 255, value - 1, value + 1, value + 256, 2**30} - {value}
        ):
            yield other, other, False
        beyond = 2**61 if name == "format" else 2**32  # a weight's format fills 61 bits
        for other in [*NEVER_VALID, value + beyond]:
            yield other, other, True
    elif isinstance(value, float):
        for other in (0.0, -1.0, 1e300, float("inf"), float("nan")):
            yield other, other, False
    elif isinstance(value, torch.dtype):
        for other in (torch.float32, torch.float64, torch.uint8, torch.complex64):
            yield other, other, other != torch.float32
    elif isinstance(value, list):
        yield "one short", value[:-1], True
        yield "one more", [*value, value[-1]], True
        for index, element in enumerate(value):
            for label, other, _ in changes(name, element, call):
                is_wrong = call.name.startswith("mlp") and other in NEVER_VALID
                yield f"[{index}] = {label}", [*value[:index], other, *value[index + 1 :]], is_wrong


def outcome(call, arguments, byte):
    """What a call returns and leaves in its tensors when `byte` surrounds them, or None if it refuses."""
    leaves, structure = tree_flatten(list(arguments))
    guards = [Guarded(a, byte) if isinstance(a, torch.Tensor) and not a.is_meta else None for a in leaves]
    guarded = [guard.tensor if guard else leaf for guard, leaf in zip(guards, leaves, strict=True)]
    arguments = tree_unflatten(guarded, structure)
    try:
        result = call.operator(*arguments)
    except RuntimeError:  # were it a kernel's fault, the next CUDA call would raise too
        return None
    intact = [(guard.margins() == byte).all() for guard in guards if guard]
    assert all(intact), "it wrote outside its tensors"
    results = arguments[-1:] if result is None else result if isinstance(result, tuple) else [result]
    return [tensor for tensor in results if isinstance(tensor, torch.Tensor) and not tensor.is_meta]


def check_changes(call):
    assert outcome(call, call.arguments, 0) is not None
    for position, (name, value) in enumerate(zip(call.names, call.arguments, strict=True)):
        for label, other, must_refuse in changes(name, value, call):
            arguments = [*call.arguments[:position], other, *call.arguments[position + 1 :]]
            try:
                first = outcome(call, arguments, 0)
                assert first is None or not must_refuse, "it did not refuse"
                if first:
                    assert all(map(same_bits, first, outcome(call, arguments, 0xFF))), "it read stray memory"
            except Exception as error:
                error.add_note(f"in {call.name}, with {name} {label}")
                raise


@pytest.mark.parametrize("name", TENSOR_OPERATORS)
def test_operators_on_tensors(backend, name):
    for call in calls_of(name, backend):
        check_changes(call)


@pytest.mark.parametrize("call", tensorless_calls(), ids=lambda call: call.name)
def test_operators_without_tensors(call):
    with hb.limit_kernels():
        check_changes(call)


def test_the_guards_notice_stray_writes_and_reads(device):
    guard = Guarded(torch.ones(3, device=device), 7)
    before = guard.tensor.as_strided((1,), (1,), guard.tensor.storage_offset() - 1)
    assert before.view(torch.uint8).tolist() == [7] * 4
    assert (guard.margins() == 7).all()
    before.zero_()
    assert not (guard.margins() == 7).all()


def test_mixed_offsets_may_lie_in_the_output(device):
    q = rowwise.quantize(torch.randn(600, 16, device=device), 8).view(300, 48)
    out = torch.empty(300, 32, device=device)
    offsets = out.view(torch.int32)[0, :3].copy_(torch.tensor([0, 24, 48]))
    assert same_bits(rowwise.dequantize_mixed(q, offsets, out=out), rowwise.dequantize_mixed(q, [0, 24, 48]))


def test_repack_refuses_to_write_over_its_input(device):
    w = hb.quantize_weight(torch.randn(64, 128, device=device), "fp6")
    with pytest.raises(RuntimeError, match="must not overlap"):
        ops.repack(w.codes, w.recipe.format.id, w.description.layout, 64, 128, 1, w.codes)
