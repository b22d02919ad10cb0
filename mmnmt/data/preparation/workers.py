"""A process pool with ordered results and a bounded queue, whose workers never outlive the parent process."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Self

from tqdm import tqdm

from mmnmt.cpu import count_available_cores
from mmnmt.errors import UserError

# tqdm's default lock is a multiprocessing one. Since Python 3.14 it starts a resource tracker process, which forked
# workers keep alive after an interrupt. Only the parent process shows progress.
tqdm.set_lock(threading.RLock())


class WorkerPool:
    """A context manager for `worker_count` processes; by default, one per available core."""

    def __init__(self, worker_count: int | None) -> None:
        self.worker_count = worker_count or count_available_cores()
        self.other_children = set(multiprocessing.active_children())
        # Forked workers start immediately, and the caller's script needs no __main__ guard.
        self.executor = ProcessPoolExecutor(self.worker_count, multiprocessing.get_context("fork"), _initialize_worker)

    def __enter__(self) -> Self:
        self.executor.submit(int).result()  # fork now, before a progress bar starts its thread
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:  # do not wait for running tasks, which can take hours
            for child in set(multiprocessing.active_children()) - self.other_children:
                child.kill()
        self.executor.shutdown()
        if error_type and issubclass(error_type, BrokenExecutor):
            raise UserError("a worker was killed, probably out of memory; lower --workers or --vocab-sentences")

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> Iterator[Result]:
        """Yield `function(item)` for each of `items` in order, with a progress bar titled `label`."""
        pending: deque[Future[Result]] = deque()
        submitted_count = 0
        for _ in tqdm(items, desc=label, disable=None, leave=False):
            while submitted_count < len(items) and len(pending) < max(128, 4 * self.worker_count):
                pending.append(self.executor.submit(function, items[submitted_count]))
                submitted_count += 1
            yield pending.popleft().result()


def _initialize_worker() -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it and kills the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
