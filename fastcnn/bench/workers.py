"""Worker processes, which confine a crash or a GPU fault to one case."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

from .. import cache
from . import jobs
from .cases import Case
from .implementations import FASTCNN
from .jobs import Record, Settings

_SPAWN = multiprocessing.get_context("spawn")


def _get_inductor_cache_directory() -> Path:
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or cache.get_directory() / "inductor")


def _make_environment() -> dict[str, str]:
    # Unless it is set, Inductor moves Triton's cache in the middle of a process.
    triton_cache = os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache"
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(_get_inductor_cache_directory()),
        "TRITON_CACHE_DIR": str(triton_cache),
        "KINETO_LOG_LEVEL": "6",  # The profiler would log each start and stop into the table.
    }


def _initialize_worker(settings: Settings, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    settings.apply()


class Worker:
    """One process, replaced whenever a job leaves it broken."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pool = self._create_pool()

    def _create_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(
            1, _SPAWN, _initialize_worker, (self.settings, _make_environment())
        )

    def run(self, error_key: str, job: Callable[..., Record], *arguments: Any) -> Record:
        """Returns `job(*arguments, settings)`, or a record with its error under `error_key`."""
        try:
            record = self.pool.submit(job, *arguments, self.settings).result()
        except Exception as error:
            record = {"errors": {error_key: jobs.summarize_error(error)}}
        if record.get("errors") and not self._is_healthy():
            self.pool.shutdown()
            self.pool = self._create_pool()
        return record

    def _is_healthy(self) -> bool:
        try:
            self.pool.submit(jobs.check_device, self.settings).result()
        except Exception:
            return False
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown(cancel_futures=True)


def precompile_cases(
    cases: list[Case], settings: Settings, process_count: int, timeout: float
) -> tuple[int, int]:
    """Populates the compilers' disk caches in parallel. Returns (completed, total) job counts.

    Autotuning results are unreliable while processes compete for the device, so both fastcnn's and
    Inductor's are discarded.
    """
    tasks = [
        (name, case, settings)
        for case in cases
        for name in settings.list_implementations(case)
        if "compile" in name or (name == FASTCNN and settings.device.type == "cuda")
    ]
    existing_configs = set(_get_inductor_cache_directory().rglob("*.best_config"))
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as temporary_cache:
        environment = _make_environment() | {
            "FASTCNN_CACHE_DIR": temporary_cache,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        with _SPAWN.Pool(process_count, _initialize_worker, (settings, environment)) as pool:
            results = [pool.apply_async(jobs.compile_implementation, task) for task in tasks]
            for result in results:
                result.wait(max(0, deadline - time.monotonic()))
            completed_count = sum(result.ready() and result.successful() for result in results)
    for path in set(_get_inductor_cache_directory().rglob("*.best_config")) - existing_configs:
        path.unlink()
    return completed_count, len(tasks)
