"""Runs the cases on a device and on the CPU, and compares them."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxloom.conformance.cases import CASES, Case
from voxloom.conformance.inputs import Inputs, torch
from voxloom.frameworks.checks import check_choice
from voxloom.runtime.dispatch import backend_for, register_backend

# The error allowed, as a share of the largest finite value of a result.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Report:
    """What `check_device` found. Printing it gives a summary.

    Attributes:
        passed: The names of the cases that agree with the CPU.
        failures: What went wrong in each of the others.
        supplied: The back end's kernels that gave a result in some case.
        missing: The kernels that some case needed, and that the back end lacks or declined.
    """

    passed: tuple[str, ...]
    failures: dict[str, str]
    supplied: tuple[str, ...]
    missing: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"FAILED {name}: {why}" for name, why in self.failures.items()]
        lines.append(f"Run by the back end: {', '.join(self.supplied) or 'none'}")
        lines.append(f"Left to voxloom: {', '.join(self.missing) or 'none'}")
        return "\n".join([*lines, f"{len(self.passed)} passed, {len(self.failures)} failed"])


class _Recorder:
    """Stands in for a back end, and notes what becomes of the calls to each kernel."""

    def __init__(self, backend: object) -> None:
        self.backend = backend
        self.supplied: set[str] = set()
        self.missing: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self.backend, name, None)

        def recorded(*buffers: Any, **options: Any) -> Any:
            results = NotImplemented if kernel is None else kernel(*buffers, **options)
            (self.missing if results is NotImplemented else self.supplied).add(name)
            return results

        return recorded


def check_device(device: Any, *, dtype: str = "float32", match: str = "") -> Report:
    """Run every operator family on a device, through the public API, and compare with the CPU.

    A case passes if its results and gradients lie on the device and match in shape, type and value
    (integers exactly), if a second run repeats them bit for bit, and if its inputs are unchanged.

    Args:
        device: A PyTorch device other than the CPU.
        dtype: The type of the features. Positions are float64 if this is, and otherwise float32.
        match: Run only the cases whose names contain this text, such as "neighbors/".
    """
    check_choice("check_device", "dtype", dtype, list(_TOLERANCES))
    cases = {name: case for name, case in CASES.items() if match in name}
    if not cases:
        raise ValueError(f"check_device: no case's name contains {match!r}. They are: {', '.join(CASES)}.")
    try:
        device = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"check_device: PyTorch cannot make a tensor on {device!r}. Import the package that sets up the device."
        ) from error
    if device.type == "cpu":
        raise ValueError("check_device: the CPU is what other devices are compared with. Name an accelerator.")
    recorder, failures = _Recorder(backend_for(device.type)), {}
    register_backend(device.type, recorder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "voxloom has no", RuntimeWarning)  # the report lists them all
            for name, case in cases.items():
                try:
                    (_check_refusal if "refuses" in name else _check_results)(case, device, dtype)
                except Exception as error:  # a kernel under test may raise anything
                    failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())}"
    finally:
        register_backend(device.type, recorder.backend)
    passed = tuple(name for name in cases if name not in failures)
    return Report(passed, failures, tuple(sorted(recorder.supplied)), tuple(sorted(recorder.missing)))


def _check_refusal(case: Case, device: torch.device, dtype: str) -> None:
    try:
        _run(case, device, dtype)
    except ValueError:
        return
    raise AssertionError("the input was accepted, where a ValueError is due")


def _check_results(case: Case, device: torch.device, dtype: str) -> None:
    expected, actual, again = (_run(case, where, dtype) for where in (torch.device("cpu"), device, device))
    for name, wanted in expected.items():
        slack = _TOLERANCES[dtype] if wanted.is_floating_point() else 0
        largest = max([*wanted[wanted.isfinite()].abs().tolist(), 0])
        _compare(f"{name} differs from the CPU's", actual[name], wanted, slack * largest)
        _compare(f"{name} differs between two runs", again[name], actual[name], 0)


def _compare(problem: str, actual: torch.Tensor, wanted: torch.Tensor, slack: float) -> None:
    torch.testing.assert_close(actual, wanted, rtol=0, atol=slack, equal_nan=True, msg=lambda why: f"{problem}. {why}")


def _run(case: Case, device: torch.device, dtype: str) -> dict[str, torch.Tensor]:
    """Return a case's results and gradients on the host, by name."""
    inputs = Inputs(device, getattr(torch, dtype))
    results = {f"result {i}": result for i, result in enumerate(case(inputs)) if result is not None}
    outputs = [result for result in results.values() if getattr(result, "requires_grad", False)]
    leaves = [tensor for tensor, _ in inputs.made if tensor.requires_grad]
    if outputs:
        seeds = [inputs.tensor(inputs.random.integers(-2, 3, tuple(y.shape)), y.dtype) for y in outputs]
        gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        results |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients) if gradient is not None}
    for i, (tensor, original) in enumerate(inputs.made):
        _compare(f"input {i} was modified", tensor.detach().cpu(), original, 0)
    for name, result in results.items():
        if not isinstance(result, np.ndarray) and result.device != device:
            raise AssertionError(f"{name} is on {result.device}, not on {device}")
    return {name: torch.as_tensor(result).detach().cpu() for name, result in results.items()}
