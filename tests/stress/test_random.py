"""A sample of the random cases, and fault injection tests of the full run's checks."""

import subprocess
import sys

import pytest
import torch

from fastcnn import backends
from fastcnn.backends import cpu
from fastcnn.backends.cpu.launch import ForwardRoutine
from fastcnn.executor.allocators import MIN_POOLED_BYTES
from fastcnn.problems import DropoutProblem
from tests.support import cases, memory
from tests.support.kernel_harness import check_problem

from . import fuzz, sanitized
from .allocation_failure import fail_each_allocation
from .random_cases import Case

WINOGRAD = "winograd2", "winograd4", "winograd2x5"
KERNELS = {
    "conv": ("patches", "pointwise", "gemm", "direct", "sparse", "depthwise", *WINOGRAD),
    "conv_bn_inference": ("direct", "winograd2", "winograd4", "depthwise"),
    "conv_transpose": ("patches", "direct", "depthwise"),
    "pool": ("bands", "channels", "global", "halving"),
    "norm": ("norm",),
    "linear": ("gemm",),
    "loss": ("samples", "classes", "scale"),
    "dropout": ("dropout",),
}


def test_random_cases_reach_every_kernel(set_threads):
    set_threads(1)
    ran = set()
    for number in range(600):
        try:
            ran.update(Case.from_number(0, number).run())
        except Exception as error:
            error.add_note(f"Replay: python -m {fuzz.__name__} --start {number} --cases 1 --plain")
            raise
    assert ran >= {f"{op} cpu/{name}" for op, names in KERNELS.items() for name in names}


def test_the_large_winograd_tile_leaves_few_terms_to_other_kernels():
    """Its noise would be twice the bound in this sparse gradient."""
    problem = cases.make_conv(11, 198, (18, 4), 1, 3, "max", padding=(0, 1))
    assert "cpu/winograd2" in check_problem("cpu", problem, quick=True, kinds=["reals"])


def run_sanitized_python(code):
    options = {"cwd": sanitized.ROOT, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", code], env=sanitized.make_environment(), **options)


def call_sanitized(function, *arguments):
    """Calls a function of this file on the sanitized kernels."""
    path = str(sanitized.build_module())
    load = f"from {sanitized.__name__} import load_module; load_module({path!r})"
    return run_sanitized_python(
        f"{load}; import {__name__} as tests; tests.{function.__name__}(*{arguments})"
    )


@pytest.fixture(scope="module")
def call_injected_fault(tmp_path_factory):
    library, sources = (
        tmp_path_factory.mktemp("injected_faults") / "injected_faults.so",
        sanitized.ROOT / "csrc/cpu",
    )
    files = sanitized.ROOT / "tests/stress/injected_faults.cpp", sources / "runtime/runtime.cpp"
    flags = "-std=c++20", "-shared", "-fPIC", f"-I{sources}", *sanitized.FLAGS
    subprocess.run([*sanitized.COMPILER, *flags, *files, "-lgomp", "-o", library], check=True)
    return lambda call: run_sanitized_python(
        f"import ctypes; print(ctypes.CDLL('{library}').{call})"
    )


@pytest.mark.stress
def test_scratch_memory_starts_as_nan(call_injected_fault):
    assert call_injected_fault("touch_scratch(31)").stdout == "1\n"


@pytest.mark.stress
@pytest.mark.parametrize(
    ("call", "report"),
    [
        ("touch_scratch(32)", "heap-buffer-overflow"),
        ("touch_scratch(-1)", "heap-buffer-overflow"),
        ("add_to_int_max(1)", "signed integer overflow"),
    ],
)
def test_injected_faults_are_reported(call_injected_fault, call, report):
    result = call_injected_fault(call)
    assert result.returncode and report in result.stderr


def _make_dropout(size):
    cpu_float32 = {"device": torch.device("cpu"), "dtype": torch.float32}
    return DropoutProblem(**cpu_float32, batch_size=1, training=True, shape=(size,), p=0.5)


def read_past_an_input(isa):
    """The partial last vector, which is a masked load on x86, reads one element too many."""
    with cpu.use_isa(isa):
        (kernel,) = backends.list_kernels("cpu", _make_dropout(35))
    kernel.run(memory.copy_to_spec(torch.ones(34), _make_dropout(34).output), torch.tensor(0))


@pytest.mark.stress
@pytest.mark.parametrize("isa", cpu.supported_isas())
def test_a_read_past_a_tensor_is_reported(isa):
    result = call_sanitized(read_past_an_input, isa)
    assert result.returncode and "heap-buffer-overflow" in result.stderr
    assert f"fastcnn::{isa}::" in result.stderr


def test_the_tensor_pool_hides_no_overrun():
    size = MIN_POOLED_BYTES // 4 + 3
    problem, x, seed = _make_dropout(size), torch.ones(size + 1), torch.tensor(0)
    one_too_many = ForwardRoutine(
        cpu.make_native_kernel("dropout", problem, size=size + 1, matrix=(1, size + 1)), problem
    )
    backends.list_kernels("cpu", problem)[0].run(x, seed)  # Leaves an idle block of this size.
    with memory.poison_allocations() as assert_guards_intact:
        for _ in range(2):
            one_too_many(x, seed)
            with pytest.raises(AssertionError, match="wrote outside"):
                assert_guards_intact()


def fail_batch_norm_allocations():
    torch.set_num_threads(3)
    with fail_each_allocation() as failures:
        check_problem("cpu", cases.make_norm(22, 81, (4, 18)), quick=True)
    assert failures


@pytest.mark.stress
def test_a_failed_allocation_leaves_the_running_statistics():
    result = call_sanitized(fail_batch_norm_allocations)
    assert result.returncode == 0, result.stderr
