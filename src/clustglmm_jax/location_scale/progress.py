"""Progress reporting and cancellation for slow sampling."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field

from clustglmm_jax._progress import create_bar

_BAR_DELAY_SECONDS = 5


@dataclass(frozen=True)
class ProgressReporter:
    """`stop_event` cancels work in a thread, which Ctrl-C does not reach."""

    is_shown: bool
    stop_event: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def track_steps(self, description: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Yield a callback for completed steps. Its bar appears after a delay."""

        def report_steps(count: int) -> None:
            if self.stop_event.is_set():
                raise CancelledError
            bar.update(count)

        with create_bar(
            self.is_shown, desc=description, total=total, delay=_BAR_DELAY_SECONDS
        ) as bar:
            yield report_steps
