"""The protocol between a training process and its launcher: stop signals and exit statuses."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)  # both request a checkpoint followed by an exit

# Exit statuses. The SLURM job script requeues after every non-zero status except `USER_ERROR`.
USER_ERROR = 2  # an error that a retry would repeat; argparse uses the same status
STOPPED = os.EX_TEMPFAIL  # 75: a checkpoint was saved after a stop signal, and training is incomplete
STALLED = 76  # a rank made no progress within the stall timeout; other ranks may still be running or suspended


def block_stop_signals() -> None:
    """Block `STOP_SIGNALS` in this process and its future children, until `handle_stop_signals` unblocks them.

    Importing torch takes seconds, during which an unblocked stop signal would terminate the process.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


@contextmanager
def handle_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    """Unblock `STOP_SIGNALS`, and call `action` for each one that is pending or arrives inside the context."""
    previous_handlers = {signum: signal.signal(signum, lambda *_: action()) for signum in STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
