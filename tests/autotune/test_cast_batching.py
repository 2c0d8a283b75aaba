"""The casts of a program's inputs take one call, and so do those of its outputs."""

import functools
from unittest import mock

import pytest
import torch
from torch import Tensor

from fastcnn import torch_private
from fastcnn.executor import ProgramBuilder, builder, cast_batching
from fastcnn.problems import TensorSpec
from tests.support.replay import draw_batch, make_net, run_scenario, train

pytestmark = pytest.mark.no_launch_threshold


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of tensors in each multi-tensor copy."""
    sizes = []

    def copy_all(destinations, sources):
        assert [t.stride() for t in destinations] == [t.stride() for t in sources]
        assert len({t.dtype for t in destinations}) == len({t.dtype for t in sources}) == 1
        sizes.append(len(sources))
        torch._foreach_copy_(destinations, sources)

    monkeypatch.setattr(torch_private, "foreach_copy", copy_all)
    return sizes


def cast(program, buffer, dtype=torch.bfloat16):
    return program.convert(buffer, buffer.spec.as_dense()._replace(dtype=dtype))


def run_program(emit, *tensors):
    program = ProgramBuilder(torch.device("cpu"))
    inputs = [program.add_input(TensorSpec.from_tensor(tensor)) for tensor in tensors]
    return program.build(emit(program, *inputs))(list(tensors))


@pytest.mark.parametrize("replays", [False, True])
def test_a_training_step_casts_in_two_calls(graphs, batch_sizes, replays):
    def scenario():
        net = make_net("cpu")
        net.forward = torch.autocast("cpu")(net.forward)
        return train(net, functools.partial(draw_batch, "cpu"), step_count=4)

    with mock.patch.object(builder, "batch_casts", lambda operations, *_: operations):
        expected, _ = run_scenario(scenario, is_enabled=False)
    actual, counts = run_scenario(scenario, is_enabled=replays)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # The input and 8 parameters, then 8 gradients. A capture runs each program twice.
    assert batch_sizes == ([9, 8] * 2 + [9, 9, 8, 8] if replays else [9, 8] * 4)
    assert counts["forward"] == counts["backward"] == 2 * replays


def test_other_dtypes_layouts_and_large_tensors_are_cast_alone(batch_sizes, monkeypatch):
    monkeypatch.setattr(cast_batching, "_MAX_CAST_BYTES", 64)
    small = torch.randn(2, 3)
    tensors = small, small + 1, small.half(), small.t(), torch.randn(17)
    actual = run_program(lambda program, *inputs: [cast(program, x) for x in inputs], *tensors)
    torch.testing.assert_close(actual, [tensor.bfloat16() for tensor in tensors], rtol=0, atol=0)
    assert batch_sizes == [2]


def test_a_cast_does_not_move_across_a_write_to_its_source(batch_sizes):
    def emit(program, *inputs):
        results = []
        for x in inputs:
            program.call(Tensor.neg_, x)
            results.append(cast(program, x))
            program.call(Tensor.zero_, x)
        return results

    assert [t.item() for t in run_program(emit, torch.ones(1), torch.ones(1))] == [-1, -1]
    assert not batch_sizes


def test_an_output_is_cast_before_its_other_uses(batch_sizes):
    def emit(program, *inputs):
        results = [cast(program, program.call(torch.neg, x, result=x.spec)) for x in inputs]
        program.call(Tensor.neg_, results[0])
        return results

    assert [t.item() for t in run_program(emit, *torch.ones(3, 1))] == [1, -1, -1]
    assert batch_sizes == [2]
