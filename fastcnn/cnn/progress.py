"""The progress bar of an epoch."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator

import rich.console
import rich.progress


@contextlib.contextmanager
def show_progress_bar(
    label: str, total: int | None, enabled: bool
) -> Iterator[Callable[[], object]]:
    """Yields a function to call after each step. The bar appears only in a terminal or notebook."""
    console = rich.console.Console()
    in_notebook = console.is_jupyter and importlib.util.find_spec("ipywidgets") is not None
    if not (enabled and (console.is_interactive or in_notebook)):
        yield lambda: None
        return
    # The refresh rate is low because the rendering thread competes with the kernels for a core.
    with rich.progress.Progress(console=console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(label, total=total)
        yield lambda: progress.advance(task)
