"""Put back what belongs to the whole process: random states, flags, signal handlers and the environment."""

from __future__ import annotations

import logging
import multiprocessing
import os
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch


class RandomStates:
    def __init__(self, device: torch.device) -> None:
        self._undo = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if device.type == "cuda" or torch.cuda.is_initialized():  # asking would start CUDA
            self._undo.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        if device.type not in ("cpu", "cuda"):
            module = torch.get_device_module(device)
            self._undo.append(partial(module.set_rng_state, module.get_rng_state(device), device))

    def restore(self) -> None:
        for undo in self._undo:
            undo()


@contextmanager
def process_kept(device: torch.device) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(RandomStates(device).restore)
        stack.callback(_set_environment, dict(os.environ))
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(_set_determinism, torch.are_deterministic_algorithms_enabled(), warns_only)
        stack.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        # Starting a worker fixes the start method, after which the user's set_start_method() would raise.
        stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        if device.type == "cuda":
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        _keep_autocast(stack)
        _keep_matmul_precision(stack)
        if on_main_thread():  # after Ctrl-C, Lightning ignores the next one
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, handler)
        yield


def _set_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in saved.items() if os.environ.get(name) != value})


def _set_determinism(is_on: bool, warns_only: bool) -> None:
    if is_on != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler, which takes seconds
        torch.use_deterministic_algorithms(is_on, warn_only=warns_only)


def _keep_autocast(stack: ExitStack) -> None:
    """fastai enters autocast in one event and leaves it in another, so an error between them leaves it on."""
    for device_type in ("cpu", "cuda"):
        stack.callback(torch.set_autocast_enabled, device_type, torch.is_autocast_enabled(device_type))
        stack.callback(torch.set_autocast_dtype, device_type, torch.get_autocast_dtype(device_type))
    stack.callback(_leave_autocast_to, _autocast_depth())


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _leave_autocast_to(depth: int) -> None:
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _keep_matmul_precision(stack: ExitStack) -> None:
    """Since torch 2.9 there is a tree of `fp32_precision` settings, in which "none" follows the level above.

    Reading one gives the value in effect, and writing that back would stop it from following. So each is read with
    those above it cleared. The older `set_float32_matmul_precision` writes the leaves too, so it is put back first.
    """
    backends = torch.backends
    tree: list[Any] = [backends, backends.cudnn, backends.cuda.matmul, getattr(backends.mkldnn, "matmul", None)]
    own_values = []
    for level in tree if hasattr(backends, "fp32_precision") else ():
        own_values.append((level, level.fp32_precision))
        level.fp32_precision = "none"
    older = torch.get_float32_matmul_precision()  # it raises if the tree contradicts it

    def restore() -> None:
        torch.set_float32_matmul_precision(older)
        for level, value in own_values:
            level.fp32_precision = value

    if own_values:
        restore()
    stack.callback(restore)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence logs and warnings: each trial would repeat the framework's greeting, and its advice on workers."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A second Ctrl-C waits until the weights are back."""
    handler = signal.getsignal(signal.SIGINT)
    if not (on_main_thread() and callable(handler)):
        yield
        return
    pressed = []
    signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pressed:
        handler(*pressed[0])


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
