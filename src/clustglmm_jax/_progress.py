"""Progress on stderr: live in a terminal or notebook, and rate-limited in a log."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_INTERACTIVE_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 0.1, 60.0


def create_bar(is_shown: bool, **options: Any) -> tqdm:
    """Return a tqdm bar that refreshes once a minute unless stderr is a terminal or a notebook."""
    is_interactive = is_shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    interval = _INTERACTIVE_INTERVAL_SECONDS if is_interactive else _LOG_INTERVAL_SECONDS
    return tqdm(
        disable=not is_shown, leave=False, mininterval=interval, miniters=1, smoothing=0, **options
    )


class ProgressBar:
    """The increasing sweep count of a whole fit, and the name of its current phase.

    The total is unknown until the fit has converged, so sampling shows the sweeps that are left
    before the next convergence check instead of a percentage.
    """

    def __init__(self, bar: tqdm) -> None:
        self._bar, self._lock = bar, threading.Lock()
        self._phase = ""
        self._phase_end: int | None = None

    def set_phase(self, phase: str, sweep_count: int | None = None) -> None:
        """Name the phase that begins now, with its `sweep_count` if that is known."""
        with self._lock:
            self._phase_end = None if sweep_count is None else self._bar.n + sweep_count
            self._update_postfix()
            self._bar.set_description_str(phase, refresh=phase != self._phase)
            self._phase = phase

    def add_sweeps(self, count: int) -> None:
        with self._lock:
            self._update_postfix(count)
            self._bar.update(count)

    def _update_postfix(self, added_count: int = 0) -> None:
        remaining = 0 if self._phase_end is None else self._phase_end - self._bar.n - added_count
        self._bar.set_postfix_str(f"{remaining} remaining" if remaining > 0 else "", refresh=False)


@contextmanager
def show_progress(is_shown: bool) -> Iterator[ProgressBar]:
    bar_format = "{desc}: {n} sweeps in {elapsed}{postfix}"
    with create_bar(is_shown, desc="preparing", bar_format=bar_format) as bar:
        yield ProgressBar(bar)
