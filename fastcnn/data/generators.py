"""Seeds the global random generators, and finds those that the user's own objects hold."""

import collections
import contextlib
import functools
import inspect
import json
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_MAX_SEARCH_DEPTH = 8
_MAX_CONTAINER_LENGTH = 256  # A longer container holds data.
_METHOD_NAMES = ("__call__", "__getitem__", "__iter__", "forward")


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence([n % 2**64 for n in entropy]).generate_state(1)[0])


def seed_global_generators(seed: int) -> None:
    """Seeds the CPU generators of torch, Python and NumPy."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(derive_seed(seed))  # With torch's seed it would repeat torch's stream.


def seed_generator(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def get_generator_state(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = (
        generator.get_state(legacy=False)
        if isinstance(generator, np.random.RandomState)
        else generator.bit_generator.state
    )
    return json.loads(json.dumps(state, default=np.ndarray.tolist))


def set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def find_generators(roots: Mapping[str, object]) -> dict[str, Generator]:
    """Returns the generators that `roots` refer to, by path and type. Omits the global ones."""
    global_functions: Any = random.random, np.random.rand
    visited = {id(function.__self__): function.__self__ for function in global_functions}
    visited[id(torch.default_generator)] = torch.default_generator
    pending = collections.deque((name, value, 0) for name, value in roots.items())
    generators = {}
    while pending:
        path, value, depth = pending.popleft()
        if id(value) in visited or isinstance(value, random.SystemRandom):
            continue
        visited[id(value)] = value  # The reference keeps the id unique.
        if isinstance(value, Generator):
            kind = type(getattr(value, "bit_generator", value)).__name__
            generators[f"{path}:{kind}"] = value
        elif depth < _MAX_SEARCH_DEPTH:
            pending += ((f"{path}.{key}", item, depth + 1) for key, item in _list_references(value))
    return generators


def _list_references(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, list | tuple | dict):
        if len(value) <= _MAX_CONTAINER_LENGTH:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((key, item) for key, item in items if isinstance(key, str | int))
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, types.MethodType):
        yield from enumerate((value.__self__, value.__func__))
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not assigned yet.
                yield name, cell.cell_contents
        for name in value.__code__.co_names:
            item = value.__globals__.get(name)
            # A library's functions lead to all of its internals.
            if not inspect.isfunction(item) or item.__module__ == value.__module__:
                yield name, item
        yield from enumerate((value.__defaults__, value.__kwdefaults__))
    elif not isinstance(value, type | types.ModuleType | torch.Tensor):
        yield from getattr(value, "__dict__", {}).items()
        yield from ((name, vars(type(value)).get(name)) for name in _METHOD_NAMES)
