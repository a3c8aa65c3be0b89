import dpm


class ProcessPoolExecutor(dpm.Executor):
    def __init__(self, max_workers=None, mp_context=None, *args, **options):
        options |= dict(zip(["initializer", "initargs"], args, strict=False))
        super().__init__(max_workers, **options)
