"""Warnings and exceptions that users may want to catch."""

from typing import Any


class ConvergenceWarning(UserWarning):
    """A fit has not converged; the message says what to do."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. `fit` holds the draws so far, or from `fit_many` the finished fits."""

    def __init__(self, fit: Any, progress: str) -> None:
        super().__init__(
            f"Stopped after {progress}. They are this exception's .fit; at a prompt or "
            "in a notebook: import sys; fit = sys.last_value.fit"
        )
        self.fit, self._progress = fit, progress

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fit, self._progress), vars(self)
