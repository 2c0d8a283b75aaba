"""Records the execution plans that run, and the Python frames of a call."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

from fastcnn import dispatch
from fastcnn.runtime import plan_cache


@contextlib.contextmanager
def record_plans():
    """Yields a list that gets the op names of each plan, each time that it runs."""
    runs, run_plan = [], plan_cache.run_plan

    def run_recorded(plan, inputs):
        runs.append([step.plan.problem.op_name for step in plan.steps])
        return run_plan(plan, inputs)

    dispatch.clear()
    with mock.patch.object(plan_cache, "run_plan", run_recorded):
        yield runs
    dispatch.clear()


def list_called_files(function):
    """The source file of each Python frame in a warm call."""
    function()
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        function()
    finally:
        sys.setprofile(None)
    return list(map(Path, files))
