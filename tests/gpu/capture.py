"""Captures a call's forward and backward passes in a CUDA graph."""

import torch

from tests.support.calls import assert_close, run_forward_backward


def assert_replays(call, *, warm_up):
    """Captures the call on zeros, and replays it on its real inputs."""
    function, real = call.bind_fastcnn("cuda"), call.make_inputs("cuda")
    static = [torch.zeros_like(tensor, requires_grad=True) for tensor in real]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # cuDNN and cuBLAS make their handles on first use, which must not be in a capture.
        run_forward_backward(call.bind_reference("cuda"), static)
        if warm_up:
            run_forward_backward(function, static)
    with torch.cuda.graph(graph, stream=stream):
        results = run_forward_backward(function, static)
    graph.replay()
    with torch.no_grad():
        for tensor, values in zip(static, real, strict=True):
            tensor.copy_(values)
    for _ in range(2):  # Nothing may accumulate from one replay to the next.
        graph.replay()
        assert_close(results, call.run_reference())
