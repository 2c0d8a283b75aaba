"""Maps each problem to a cached plan, which selects kernels or the ATen fallback."""

from .backend_override import BackendError, get_forced_backend, use_backend
from .cache import cached_plans, cached_runners
from .plan import DispatchPaths, Plan
from .planner import clear, make_plan, plans

__all__ = [
    "BackendError",
    "DispatchPaths",
    "Plan",
    "cached_plans",
    "cached_runners",
    "clear",
    "get_forced_backend",
    "make_plan",
    "plans",
    "use_backend",
]
