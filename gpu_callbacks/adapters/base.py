"""What every framework's adapter has: the running fit's monitor, and a guard around its hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar, cast

from gpu_callbacks.adapters.unwatched import is_unwatched
from gpu_callbacks.live.history import History, latest_history
from gpu_callbacks.live.launch import Launch
from gpu_callbacks.live.settings import Settings
from gpu_callbacks.model.containment import tell
from gpu_callbacks.model.errors import CPUFallbackError

if TYPE_CHECKING:
    from gpu_callbacks.live.monitor import Monitor

P = ParamSpec("P")
T = TypeVar("T")
STEPS = "recording steps"
LOG_AT_MOST_EVERY_S = 1.0  # to a framework's loggers, each of which may write a file or use the network


def guarded(part: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """For an adapter's methods: a failure is logged once, and does not reach training."""

    def decorate(method: Callable[P, T]) -> Callable[P, T | None]:
        @wraps(method)
        def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return method(*args, **kwargs)
            except CPUFallbackError:
                raise
            except Exception as error:
                tell(cast(Adapter, args[0]).faults, part, error)
                return None

        return guard

    return decorate


class Adapter:
    """Translates one framework's events into a `Monitor`'s. Each callback has one adapter of each class."""

    source: ClassVar[str]  # becomes `Report.source`
    hooks: ClassVar[tuple[str, ...]] = ()  # methods that the framework calls on the callback, which passes them on

    def __init__(self, callback: Any, settings: Settings, history: History) -> None:
        self.callback = weakref.ref(callback)
        self.settings, self.history = settings, history
        self.faults: dict[str, str] = {}

    def serves(self, first_argument: Any) -> bool:
        """Whether a call of a hook comes from this framework. Two frameworks may give a hook the same name."""
        return False

    @property
    def monitor(self) -> Monitor | None:
        """None unless a fit in this framework is running."""
        running: Any = self.history.running
        return running if running and running.fit.source == self.source else None

    def begin(self, **context: Any) -> Monitor:
        """Begin a fit. That ends this callback's running fit, and an idle one of another callback on this thread."""
        if self.history.running:
            self.history.running.give_way()
        if (other := latest_history()) and other.running:
            other.running.finish_if_idle()
        self.faults = {}
        from gpu_callbacks.live.monitor import Monitor  # it imports torch

        launch = None if is_unwatched() else Launch.current()
        return Monitor(self.settings, self.history, self.faults, self.source, launch, **context)

    @guarded("the report")
    def finish(self, error: BaseException | None = None) -> None:
        if monitor := self.monitor:
            monitor.finish(error)
