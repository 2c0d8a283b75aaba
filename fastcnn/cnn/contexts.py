"""Context managers for random seeds, train and eval mode, and SIGINT."""

import contextlib
import random
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ..data.generators import seed_global_generators
from ..torch_private import BatchNorm


class RandomState:
    """A snapshot of the global Python and NumPy generators, and of the given torch generators."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._torch_states = [(generator, generator.get_state()) for generator in generators]
        self._python_state = random.getstate()
        self._numpy_state = np.random.get_state(legacy=False)

    def restore(self) -> None:
        for generator, state in self._torch_states:
            generator.set_state(state)
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)


@contextlib.contextmanager
def use_seed(
    seed: int, device: torch.device, preserved: Sequence[torch.Generator] = ()
) -> Iterator[None]:
    """Seeds the global generators for one block, then restores them and those in `preserved`."""
    gpu_indices = [device.index] if device.type == "cuda" else []
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpu_indices)]
    previous_state = RandomState([*generators, *preserved])
    try:
        seed_global_generators(seed)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
    finally:
        previous_state.restore()


def iterate_with_seed[Item](items: Iterator[Item], seed: int) -> Iterator[Item]:
    """Gives the iterator its own stream of the global CPU generators, apart from its consumer's."""
    generators = [torch.default_generator]
    with use_seed(seed, torch.device("cpu")):
        iterator_state = RandomState(generators)
    while True:
        consumer_state = RandomState(generators)
        iterator_state.restore()
        try:
            item = next(items, None)
            iterator_state = RandomState(generators)
        finally:
            consumer_state.restore()
        if item is None:
            return
        yield item


@contextlib.contextmanager
def use_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    """Sets train or eval mode. A batch norm in eval mode inside a training module stays frozen."""
    previous_modes = {submodule: submodule.training for submodule in module.modules()}
    module.train(training)
    for submodule, mode in previous_modes.items():
        if previous_modes[module] and not mode and isinstance(submodule, BatchNorm):
            submodule.training = False
    try:
        with torch.set_grad_enabled(training):
            yield
    finally:
        for submodule, mode in previous_modes.items():
            submodule.training = mode


@contextlib.contextmanager
def defer_interrupt() -> Iterator[Callable[[], None]]:
    """Defers the first Ctrl-C until the yielded function is called, so that a step completes."""
    is_interrupted = False

    def record_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        if is_interrupted:
            raise KeyboardInterrupt
        is_interrupted = True

    def raise_if_interrupted() -> None:
        if is_interrupted:
            raise KeyboardInterrupt

    can_install_handler = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if can_install_handler:
        signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield raise_if_interrupted
    finally:
        if can_install_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_if_interrupted()
