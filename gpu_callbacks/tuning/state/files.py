"""Keep a trial's steps and hooks from changing the user's files.

A file that existed before the trial is never written, moved or removed, so it is whole even if the process is killed.
The trial writes and reads a stand-in for it, in a temporary folder. A new file is made where it was asked for, since
compiled code may read it, and is removed after the trial. Lines that are appended to a log stay.

This covers Python's own file functions, `torch.save`, TorchScript modules and safetensors. It leaves out the threads
that ran before `tune` began, which may be writing a real checkpoint.
"""

from __future__ import annotations

import builtins
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from torch.jit._script import RecursiveScriptModule, ScriptModule

from gpu_callbacks.model.patch import Patch

# These write logs, or caches that hold nothing of a trial and would break if some of their files were removed.
_LEFT_ALONE = (
    *("logging", "importlib", "filelock", "huggingface_hub.file_download", "huggingface_hub._snapshot_download"),
    *("torch.hub", "torch.utils.cpp_extension", "torch._dynamo.convert_frame", "torch._inductor", "triton"),
)
THREAD_PATIENCE_S = 10.0  # a thread that a step started may be saving a checkpoint of several GB


class FileGuard:
    """A context that each trial enters."""

    def __init__(self) -> None:
        self.appended_files: set[str] = set()
        self._process, self._earlier_threads = os.getpid(), set(threading.enumerate()) - {threading.current_thread()}
        self._on_this_thread = threading.local()

    def __enter__(self) -> FileGuard:
        self._stand_ins: dict[str, str] = {}  # by the real path, like the next two
        self._new: set[str] = set()
        self._removed_folders: set[str] = set()  # as far as the trial knows
        with ExitStack() as stack, self.paused():
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpudiag-tune-"))
            stack.callback(self._remove_what_is_new)
            for owner, name, handler in self._functions():
                if hasattr(owner, name):
                    stack.enter_context(Patch(owner, name, partial(self._call, handler), decorate=staticmethod))
            for module_class in (ScriptModule, RecursiveScriptModule):  # traced, and scripted
                stack.enter_context(Patch(module_class, "save", partial(self._call, self._write_script)))
            stack.callback(_wait_for_new_threads, set(threading.enumerate()))
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """On this thread, as for loading: a dataset may fill a cache on disk, as it does in workers."""
        was_paused, self._on_this_thread.is_paused = self._is_paused, is_paused
        try:
            yield
        finally:
            self._on_this_thread.is_paused = was_paused

    @property
    def _is_paused(self) -> bool:
        return getattr(self._on_this_thread, "is_paused", False)

    def _functions(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        old_pathlib = getattr(pathlib, "_normal_accessor", None)  # Python 3.10's holds the original functions
        for owner in (builtins, io, old_pathlib):
            yield owner, "open", self._open
        yield sys.modules.get("IPython.core.interactiveshell"), "io_open", self._open  # a notebook's `open`
        yield os, "open", self._open_descriptor
        yield os, "truncate", partial(self._write, keeps_contents=True)
        yield from ((os, name, self._set_metadata) for name in ("chmod", "utime"))  # `shutil.copy` calls them
        for owner in (os, old_pathlib):
            yield from ((owner, name, self._move) for name in ("rename", "replace"))
            yield from ((owner, name, self._remove) for name in ("remove", "unlink", "rmdir"))
            yield from ((owner, name, self._link) for name in ("symlink", "link"))
            yield owner, "mkdir", self._make_folder
        yield sys.modules["torch.serialization"], "_open_zipfile_writer", self._write
        with suppress(ImportError):  # imported now, since a step may import it only when it saves
            yield import_module("safetensors.torch"), "serialize_file", self._write_tensors

    def _call(self, handler: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        is_the_trials = os.getpid() == self._process and threading.current_thread() not in self._earlier_threads
        if self._is_paused or not is_the_trials or _caller_is_left_alone():
            return original(*args, **named)
        with self.paused():
            return handler(original, *args, **named)

    # Each of these takes the original function, and its arguments

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **named: Any) -> Any:
        if named.get("opener"):  # as in `tempfile`: the opener chooses the file, and calls `os.open`
            with self.paused(False):
                return original(file, mode, *args, **named)
        if "a" in mode:
            file = self._to_append(file)
        elif set(mode) & set("wx+"):
            file = self._to_write(file, keeps_contents="w" not in mode)
        else:
            file = self._to_read(file)
        return original(file, mode, *args, **named)

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **named: Any) -> Any:
        if flags & (os.O_WRONLY | os.O_RDWR) and named.get("dir_fd") is None:
            path = self._to_append(path) if flags & os.O_APPEND else self._to_write(path, not flags & os.O_TRUNC)
        return original(path, flags, *args, **named)

    def _write(self, original: Any, path: Any, *args: Any, keeps_contents: bool = False) -> Any:
        return original(self._to_write(path, keeps_contents), *args)

    def _set_metadata(self, original: Any, path: Any, *args: Any, **named: Any) -> Any:
        return original(self._to_read(path), *args, **named)

    def _write_tensors(self, original: Any, tensors: Any, filename: Any, *args: Any, **named: Any) -> Any:
        return original(tensors, self._to_write(filename), *args, **named)

    def _write_script(self, original: Any, module: Any, f: Any, **named: Any) -> Any:
        return original(module, self._to_write(f), **named)

    def _move(self, original: Any, src: Any, dst: Any, **named: Any) -> None:
        source = _entry(src)
        if self._is_the_users(source):
            if os.path.isfile(source):
                shutil.copyfile(self._to_read(source), self._to_write(dst))
            else:
                self._removed_folders.add(source)
            return
        target = self._stand_in(_entry(dst)) if self._is_the_users(_entry(dst)) else _entry(dst)
        if not os.path.lexists(source):
            original(src, dst, **named)  # raises
        if os.path.isdir(source) and os.path.isdir(target) and source != target:
            shutil.rmtree(target)  # the trial made it, and believes that it has removed it
        shutil.move(source, target)
        moved = {path for path in self._new if path.startswith(source + os.sep)}
        self._new |= {target, *(target + path.removeprefix(source) for path in moved)}

    def _remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is not None:  # from `shutil.rmtree`, which does not say where the file is
            return
        if os.path.isdir(path):
            self._removed_folders.add(_entry(path))
        elif not self._is_the_users(_entry(path)):
            original(path)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **named: Any) -> None:
        if not self._is_the_users(_entry(dst)):
            original(src, dst, *args, **named)
            self._new.add(_entry(dst))

    def _make_folder(self, original: Any, path: Any, *args: Any, **named: Any) -> None:
        if _entry(path) not in self._removed_folders:
            original(path, *args, **named)
            self._new.add(_entry(path))

    # Paths

    def _to_write(self, file: Any, keeps_contents: bool = False) -> Any:
        if not (path := _real_path(file)):
            return file
        if not os.path.exists(path):
            self._new.add(path)
        if not (os.path.isfile(path) and self._is_the_users(path)):
            return file
        if keeps_contents and path not in self._stand_ins:
            shutil.copyfile(path, self._stand_in(path))
        return self._stand_in(path)

    def _to_append(self, file: Any) -> Any:
        path = _real_path(file)
        if path and path not in self._new and path not in self._stand_ins and not path.startswith("/dev/"):
            self.appended_files.add(path)
        return self._to_read(file)

    def _to_read(self, file: Any) -> Any:
        return self._stand_ins.get(_real_path(file), file) if self._stand_ins else file

    def _stand_in(self, path: str) -> str:
        name = f"{len(self._stand_ins)}-{os.path.basename(path)}"
        return self._stand_ins.setdefault(path, os.path.join(self._scratch, name))

    def _is_the_users(self, path: str) -> bool:
        return os.path.lexists(path) and path not in self._new

    def _remove_what_is_new(self) -> None:
        for path in sorted(self._new, reverse=True):  # a folder comes after what it holds
            with suppress(OSError):  # it has been moved, or the folder holds a log
                os.rmdir(path) if os.path.isdir(path) and not os.path.islink(path) else os.remove(path)


def _wait_for_new_threads(earlier: set[threading.Thread]) -> None:
    deadline = time.monotonic() + THREAD_PATIENCE_S
    for thread in set(threading.enumerate()) - earlier:
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):  # a pool's threads never end
            thread.join(max(0.0, deadline - time.monotonic()))


def _real_path(file: Any) -> str:
    """Empty for a descriptor or a file object."""
    return os.path.realpath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else ""


def _entry(path: Any) -> str:
    """Like the real path, but of a link itself and not of its target."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _caller_is_left_alone() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = f"{frame.f_globals.get('__name__')}."
        if module == "gpu_callbacks.tuning.bench.":  # the trial begins here
            break
        if any(module.startswith(f"{name}.") for name in _LEFT_ALONE):
            return True
    return False
