"""Runs every backward on one long-lived second thread, as torch does for a GPU.

That thread numbers its autograd nodes by itself, and has no CUDA context. It gets the caller's
modes and current stream.
"""

import ctypes
import functools
import os
import queue
import threading
from concurrent.futures import Future
from ctypes import c_void_p

import torch


def run_backwards_on_a_thread(library):
    api = ctypes.PyDLL(library)  # which keeps the GIL, since torch's state holds Python objects
    for name in "save_thread", "enter_thread", "swap_stream":
        getattr(api, f"double_{name}").restype = c_void_p
    jobs, process = queue.SimpleQueue(), os.getpid()

    def work(function, state, stream, outcome):
        entered = api.double_enter_thread(c_void_p(state))
        api.double_swap_stream(c_void_p(stream))
        try:
            report = functools.partial(outcome.set_result, function())
        except BaseException as error:
            report = functools.partial(outcome.set_exception, error)
        del function
        api.double_leave_thread(c_void_p(entered))
        return report

    def serve():
        while True:
            work(*jobs.get())()

    thread = threading.Thread(target=serve, name="autograd", daemon=True)
    thread.start()

    def run_backward(*args, original=torch.autograd._engine_run_backward, **kwargs):
        if threading.current_thread() is thread or os.getpid() != process:
            return original(*args, **kwargs)
        outcome, stream = Future(), api.double_swap_stream(None)
        api.double_swap_stream(c_void_p(stream))
        call = functools.partial(original, *args, **kwargs)
        jobs.put((call, api.double_save_thread(), stream, outcome))
        del call, args, kwargs
        try:
            return outcome.result()
        finally:
            outcome.exception()  # as in torch, Ctrl-C does not end the wait
            del outcome

    torch.autograd._engine_run_backward = run_backward
