"""Runs validation and autotuning apart from the calling thread's autograd and autocast state."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable

import torch

_THREAD_NAME = "fastcnn-autotune"


@functools.cache
def _get_executor() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)


def run_in_calling_thread[Result](device: torch.device, work: Callable[[], Result]) -> Result:
    """Run with the caller's autocast, grad mode and saved-tensor hooks set aside."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        return work()


def run_in_worker_thread[Result](device: torch.device, work: Callable[[], Result]) -> Result:
    """Run on an idle device, in a thread that has none of the caller's autocast, grad mode,
    saved-tensor hooks or dispatch modes."""

    def run() -> Result:
        # The caller may be autograd's own thread for this device, which is waiting for us.
        with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            torch.cuda.synchronize()
            try:
                return work()
            finally:
                torch.cuda.synchronize()

    if threading.current_thread().name.startswith(_THREAD_NAME):
        return work()
    try:
        future = _get_executor().submit(run)
    except RuntimeError:  # Executors close when the main thread ends, though others may go on.
        future = None
    return future.result() if future else run_in_calling_thread(device, run)
