"""For a job under the fixture `with_file_calls`: following the core's calls, and failing them."""

import ctypes
import os
import traceback

_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)


def follow(hear):
    """Call `hear(call, path)` before each, in the core's thread. It may raise OSError."""

    def hook(call, path):
        try:
            hear(call.decode(), os.fsdecode(path))
        except OSError as error:
            return error.errno
        except BaseException:
            traceback.print_exc()
            os._exit(3)
        return 0

    # It must never be freed, and a rehearsal would take it out of any list again.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pointer := _HOOK(hook)))
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(ctypes.CDLL(None), "file_call_hook").value = address
