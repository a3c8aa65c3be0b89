from types import SimpleNamespace

import dpm
import psutil
from farm import pids


class ProcessPoolExecutor(dpm.Executor):
    def __init__(self, max_workers=None, mp_context=None, *args, **options):
        options |= dict(zip(["initializer", "initargs"], args, strict=False))
        super().__init__(max_workers, **options)

    @property
    def _processes(self):
        """The tests count these, and join them."""
        self.resize(self._max_workers)  # which waits for any replacement
        return {pid: SimpleNamespace(join=psutil.Process(pid).wait) for pid in pids(self)}
