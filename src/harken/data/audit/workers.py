"""The pool that decodes clips."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

from harken.errors import HarkenError

_MAX_WORKERS = 32
_MAX_THREADS = 8
_CLIPS_WORTH_A_FORK = 2000


@contextmanager
def worker_pool(num_clips: int) -> Iterator[Executor]:
    """Threads for a small job. The interpreter lock limits those, so a large job gets forked processes.

    Never spawned ones: they import the user's script again, and with it torch.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if can_fork and cores > 1 and num_clips >= _CLIPS_WORTH_A_FORK:
        pool = _forked_pool(min(cores, _MAX_WORKERS))
    else:
        pool = ThreadPoolExecutor(min(cores, _MAX_THREADS))
    try:
        yield pool
    except BrokenExecutor:
        raise HarkenError(
            "A process that was checking audio died, either for lack of memory or in a decoder. "
            "Free some memory, or check the corpus in parts to find the file."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _forked_pool(workers: int) -> Executor:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=_follow_parent)
    # The first task forks every worker. That must happen before the progress bar starts its thread. Python
    # also warns of the idle threads of NumPy and Arrow, but the workers need none of their locks.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pool.submit(int)
    return pool


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does: an orphan would hold the cache's lock for ever."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
