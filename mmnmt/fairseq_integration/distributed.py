"""Agreement among the ranks, and the watchdog that ends a rank which makes no progress."""

import faulthandler
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

from mmnmt.errors import UserError
from mmnmt.launch.signals import STALLED

DEFAULT_STALL_TIMEOUT_SECONDS = 600
LONG_PHASE_MULTIPLIER = 6  # of the timeout, for start-up, the first update, a validation batch and a save
SLOW_UPDATE_MULTIPLIER = 5  # no phase times out within this multiple of the previous update's duration
TICK_SECONDS = 0.25
STDERR_DESCRIPTOR = 2


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def is_true_on_any_rank(condition: bool) -> bool:
    """Return the logical OR of `condition` over the ranks. Every rank must call this at the same point."""
    if not dist.is_initialized():
        return condition
    count = torch.tensor(int(condition), device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(count)
    return bool(count)


@contextmanager
def broadcast_errors() -> Iterator[None]:
    """Make all ranks leave the context together, and raise a `UserError` of the first rank on all of them."""
    message: list[str | None] = [None]
    try:
        yield
    except UserError as error:
        if not (dist.is_initialized() and is_first_rank()):
            raise
        message = [str(error)]
    if dist.is_initialized():
        dist.broadcast_object_list(message)
    if message[0] is not None:
        raise UserError(message[0])


class _Phase(NamedTuple):
    name: str
    start_seconds: float
    timeout_seconds: float


class Watchdog:
    """A context manager that prints all stacks and exits with `STALLED` when a phase of training exceeds its timeout.

    `timeout_seconds` is --heartbeat-timeout: negative for the default, 0 to disable. The clock counts the ticks of a
    thread, so time during which this process is suspended does not count; the ranks that wait for it time out instead.
    """

    def __init__(self, timeout_seconds: float, rank: int = 0) -> None:
        self.timeout_seconds = DEFAULT_STALL_TIMEOUT_SECONDS if timeout_seconds < 0 else timeout_seconds
        self.rank = rank
        self._clock_seconds = self._update_seconds = 0.0
        self._stopped = threading.Event()
        self.start_phase("start-up", is_long=True)

    @property
    def collective_timeout(self) -> timedelta:
        """The timeout for process groups. It never expires first, as NCCL's 10 minutes would during a long save."""
        return timedelta(days=7, seconds=LONG_PHASE_MULTIPLIER * self.timeout_seconds)

    def __enter__(self) -> Self:
        if self.timeout_seconds:
            threading.Thread(target=self._monitor_phases, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def start_phase(self, name: str, is_long: bool = False) -> None:
        """Restart the timer for the phase `name`, with `LONG_PHASE_MULTIPLIER` times the timeout if `is_long`."""
        timeout = self.timeout_seconds * (LONG_PHASE_MULTIPLIER if is_long else 1)
        self._phase = _Phase(name, self._clock_seconds, max(timeout, SLOW_UPDATE_MULTIPLIER * self._update_seconds))

    def record_update_duration(self) -> None:
        """Note that the current phase, which has just ended, was an update."""
        self._update_seconds = self._clock_seconds - self._phase.start_seconds

    def _monitor_phases(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            self._clock_seconds += TICK_SECONDS
            phase = self._phase
            if self._clock_seconds - phase.start_seconds > phase.timeout_seconds:
                self._abort_process(phase)

    def _abort_process(self, phase: _Phase) -> None:
        message = (
            f"mmnmt: rank {self.rank} on {socket.gethostname()} stalled in {phase.name} for {phase.timeout_seconds:g} "
            "s, so this or another rank hangs (a suspended rank prints nothing); resume from the last checkpoint, with "
            f"a --heartbeat-timeout above {self.timeout_seconds:g} if the run is only slow. Stacks of this rank:\n"
        )
        try:  # not through logging or sys.stderr, whose locks the stalled thread may hold
            os.write(STDERR_DESCRIPTOR, message.encode())
            faulthandler.dump_traceback(STDERR_DESCRIPTOR)
        finally:
            os._exit(STALLED)
