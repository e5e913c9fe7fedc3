"""The raw operators: their registrations, and the words with which they refuse."""

from unittest import mock

import pytest
import torch
from raw_calls import TENSOR_OPERATORS, calls_of, ops, tensor_calls, tensorless_calls
from reference import random_layer, same_bits

CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


def test_every_operator_has_a_call():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("hemibit::")}
    assert registered == {f"hemibit::{call.name}" for call in tensor_calls("cpu") + tensorless_calls()}


def opcheck(call):
    arguments = list(call.arguments)
    if call.name == "linear":
        arguments[0], arguments[3] = (arguments[i].clone().requires_grad_() for i in (0, 3))
    # A traced graph can hold only tensors, so the operators that give names and numbers are never in one.
    returned = [str(result.type) for result in call.operator._schema.returns]
    is_traceable = set(returned) <= {"Tensor"} and any(isinstance(a, torch.Tensor) for a in arguments)
    checks = CHECKS if is_traceable else CHECKS[:2]
    # The check of the schema looks for changed arguments with allclose, which does not take FP8.
    with mock.patch("torch.allclose", lambda a, b, **_: same_bits(a, b)):
        results = torch.library.opcheck(call.operator, tuple(arguments), test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.parametrize("name", TENSOR_OPERATORS)
def test_opcheck(device, name):
    for call in calls_of(name, device):
        opcheck(call)


@pytest.mark.parametrize("call", tensorless_calls(), ids=lambda call: call.name)
def test_opcheck_without_tensors(call):
    opcheck(call)


@pytest.mark.parametrize(
    ("position", "spoil", "words"),
    [
        (0, lambda x: x.double(), "bfloat16, got Double"),
        (1, lambda codes: codes[:-16], "contiguous uint8"),
        (1, lambda codes: codes.char(), "contiguous uint8"),
        (1, lambda codes: torch.cat([codes[:1], codes])[1:], "aligned to 16"),
        (2, lambda scale: scale.repeat(9), "float32 vector of 24"),
        (2, lambda scale: scale.half(), "float32 vector"),
        (4, lambda format_id: -format_id, "unknown format"),
        (4, lambda format_id: format_id + (7 << 8), "unknown format family"),
        (5, lambda layout: 2**32 + layout, "small non-negative integer"),
        (5, lambda layout: 99, "unknown layout"),
        (6, lambda n: n + 64, "contiguous uint8"),
        (7, lambda k: -1, "rows and columns"),
        (9, lambda accumulation: 3, "unknown accumulation"),
    ],
)
def test_inconsistent_arguments(device, position, spoil, words):
    w = random_layer(24, 40, device=device).weight
    arguments = [
        torch.ones(3, 40, device=device, dtype=torch.bfloat16),
        w.codes,
        w.scale,
        None,
        *w.description,
    ]
    arguments[position] = spoil(arguments[position])
    with pytest.raises(RuntimeError, match=words):
        ops.linear_no_grad(*arguments)
