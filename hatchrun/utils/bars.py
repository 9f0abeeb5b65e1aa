"""Progress bars that start no thread or process, so that workers can still be forked."""

import threading
from typing import Any

from tqdm import tqdm


class Bar(tqdm):
    """By default it shows only at a terminal, and goes away when it is done."""

    monitor_interval = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # With `miniters`, a bar whose steps slow down needs no thread to redraw it.
        options = {"leave": False, "disable": None, "miniters": 1} | options
        super().__init__(*arguments, **options)


Bar.set_lock(threading.RLock())
