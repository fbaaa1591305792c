"""Progress bars that leave nothing running behind them."""

import threading
from typing import Any


def progress_bar(title: str, total: float, **options: Any) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # Its watchdog thread would outlive the engine.

    Bar.set_lock(threading.RLock())  # The default would import multiprocessing.
    return Bar(desc=title, total=total, miniters=0, **options)
