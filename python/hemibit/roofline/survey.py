"""Predictions for many shapes and recipes, beside any measurements."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hemibit.roofline.cases import Case, Model
from hemibit.roofline.devices import Device
from hemibit.roofline.estimates import BF16, Shape, estimate, torchao_estimate
from hemibit.roofline.measure import FP8_GEMM, Measured


class Prediction(NamedTuple):
    gemm_s: float
    overhead_s: float
    """The time of quantizing the activations."""
    bound: str | None = None
    hardware_bound: bool = False

    @property
    def seconds(self) -> float:
        return self.gemm_s + self.overhead_s


@dataclass(frozen=True)
class Accuracy:
    """Statistics of |predicted / measured - 1|."""

    recipe: str
    points: int
    median_error: float
    worst_error: float
    worst_case: str


@dataclass(frozen=True)
class Survey:
    device: Device
    cases: Sequence[Case]
    recipes: Sequence[str]
    """The recipes other than bf16, which is always predicted."""
    torchao: bool = False
    """Predict by torchao's model, which knows only fp8."""
    measured: Measured = field(default_factory=dict)
    model: Model | None = None
    """The model whose layers the cases are, if they are all of them."""
    _predictions: dict[tuple[Shape, str], Prediction] = field(default_factory=dict, init=False)

    def predict(self, shape: Shape, recipe: str) -> Prediction:
        if (shape, recipe) not in self._predictions:
            self._predictions[shape, recipe] = self._predict(shape, recipe)
        return self._predictions[shape, recipe]

    def _predict(self, shape: Shape, recipe: str) -> Prediction:
        if self.torchao:
            bf16_gemm, fp8_gemm, overhead = torchao_estimate(*shape, self.device)
            return Prediction(bf16_gemm, 0) if recipe == BF16 else Prediction(fp8_gemm, overhead)
        each = estimate(*shape, recipe, self.device)
        overhead = each.quantizing_seconds
        return Prediction(each.seconds - overhead, overhead, each.bound, each.hardware_bound)

    def speedup(self, shape: Shape, recipe: str) -> float:
        return self.predict(shape, BF16).seconds / self.predict(shape, recipe).seconds

    def measured_speedup(self, shape: Shape, recipe: str) -> float:
        return self.measured[shape, BF16] / self.measured[shape, recipe]

    def model_seconds(self, m: int, recipe: str) -> float:
        """The total time of the model's layers for `m` tokens."""
        assert self.model is not None
        return sum(c.layers * self.predict(c.shape._replace(m=m), recipe).seconds for c in self.model.layers)

    def hardware_bounds(self) -> list[str]:
        """The recipes whose times are those of an ideal kernel."""
        return [each for each in self.recipes if self.predict(self.cases[0].shape, each).hardware_bound]

    def accuracy(self) -> list[Accuracy]:
        """The accuracy for each recipe, and then for all together. It is empty without measurements."""
        groups = {recipe: (recipe,) for recipe in (BF16, *self.recipes)} | {"all": (BF16, *self.recipes)}
        return [self._accuracy(name, group) for name, group in groups.items() if self.measured]

    def _accuracy(self, name: str, recipes: Sequence[str]) -> Accuracy:
        keys = [(case.shape, recipe) for case in self.cases for recipe in recipes]
        errors = {key: abs(self.predict(*key).seconds / self.measured[key] - 1) for key in keys}
        (m, k, n), recipe = worst = max(errors, key=errors.__getitem__)
        median = statistics.median(errors.values())
        return Accuracy(name, len(errors), median, errors[worst], f"{recipe}, M={m} K={k} N={n}")

    def records(self) -> list[dict[str, Any]]:
        """The rows of the CSV: torchao's columns, and then under hemibit's model those of each recipe."""
        return [
            self._torchao_columns(case.shape) | ({} if self.torchao else self._own_columns(case))
            for case in self.cases
        ]

    def _torchao_columns(self, shape: Shape) -> dict[str, Any]:
        dense, fp8 = self.predict(shape, BF16), self.predict(shape, "fp8")
        b_dense, b_gemm, b_layer = (self.measured.get((shape, each), 0) for each in (BF16, FP8_GEMM, "fp8"))
        return {
            "fwd_M": shape.m,
            "fwd_K": shape.k,
            "fwd_N": shape.n,
            "r_bf16_gemm_s": dense.seconds,
            "r_fp8_gemm_s": fp8.gemm_s,
            "r_fp8_ovhd_s": fp8.overhead_s,
            "r_fp8_gemm_and_ovhd_s": fp8.seconds,
            "r_fp8_gemm_and_ovhd_spdp": dense.seconds / fp8.seconds,
            "b_bf16_gemm_s": b_dense,
            "b_fp8_gemm_s": b_gemm,
            "b_bf16_e2e_s": b_dense,
            "b_fp8_e2e_s": b_layer,
            "b_fp8_e2e_spdp": b_dense / b_layer if b_layer else 0,
            "rb_bf16_gemm_ratio": dense.seconds / b_dense if b_dense else -1,
            "rb_fp8_gemm_ratio": fp8.gemm_s / b_gemm if b_gemm else -1,
        }

    def _own_columns(self, case: Case) -> dict[str, Any]:
        columns: dict[str, Any] = {"name": case.name, "layers": case.layers}
        for recipe in self.recipes:
            predicted = self.predict(case.shape, recipe)
            columns |= {
                f"{recipe}_s": predicted.seconds,
                f"{recipe}_speedup": self.speedup(case.shape, recipe),
                f"{recipe}_bound": predicted.bound,
                f"{recipe}_hardware_bound": predicted.hardware_bound,
                f"{recipe}_measured_s": self.measured.get((case.shape, recipe)),
            }
        return columns
