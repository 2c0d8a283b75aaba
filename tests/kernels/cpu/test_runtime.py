"""What the CPU kernels share: the choice of instruction set, threads and scratch memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastcnn import backends
from fastcnn.backends import cpu
from fastcnn.executor import Routine
from tests.support import cases


@pytest.fixture
def set_isa_variable(monkeypatch):
    def set_variable(value):
        monkeypatch.setenv("FASTCNN_ISA", value)
        cpu.supported_isas.cache_clear()

    yield set_variable
    cpu.supported_isas.cache_clear()


def test_the_variable_caps_the_instruction_set(set_isa_variable):
    set_isa_variable("baseline")
    assert cpu.supported_isas() in (["baseline"], ["neon"])
    assert cpu.get_vector_width() == 4


def test_unknown_instruction_sets_are_named(set_isa_variable):
    with pytest.raises(ValueError, match="'mmx' is not one of"), cpu.use_isa("mmx"):
        pass
    set_isa_variable("mmx")
    with pytest.raises(ValueError, match="FASTCNN_ISA is 'mmx'"):
        cpu.get_isa()


def test_a_forced_instruction_set_ends_with_its_block():
    fastest, *_ = names = cpu.supported_isas()
    with cpu.use_isa(names[-1]):
        assert cpu.get_isa() == names[-1]
    assert cpu.get_isa() == fastest


def test_a_worker_that_runs_out_of_memory_raises(set_threads):
    set_threads(2)
    # Each worker asks for more scratch than an address space holds, before it reads any tensor.
    problem = cases.make_loss(2, 2**44, positions=2, soft_target=True)
    kernel = cpu.make_native_kernel("loss_forward", problem, vector_axis="samples")
    routine = Routine(problem.device, lambda builder: builder.launch(kernel) or ())
    with pytest.raises(MemoryError):
        routine()


def test_python_threads_share_a_kernel():
    problem = cases.make_pool("max", 4, 16, 40, 3, 2, padding=1)
    (kernel,) = backends.list_kernels("cpu", problem)
    inputs = torch.randn(32, *problem.input.shape)
    with ThreadPoolExecutor(4) as executor:
        outputs = [y for y, _ in executor.map(kernel.run, inputs)]
    for x, y in zip(inputs, outputs, strict=True):
        assert torch.equal(y, torch.nn.functional.max_pool2d(x, 3, 2, 1))
