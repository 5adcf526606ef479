"""The processes that `torchrun` started, or this one alone. Only the first of them writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from spikerig.models.errors import SpikerigError

T = TypeVar("T")


def size() -> int:
    """Return the number of processes. Only `torchrun` makes a cluster, though schedulers set WORLD_SIZE too."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank() -> int:
    """Return this process's number."""
    return int(os.environ["RANK"]) if size() > 1 else 0


def device() -> str:
    """Return this process's own GPU, or else the CPU."""
    import torch

    return f"cuda:{os.environ['LOCAL_RANK'] if size() > 1 else 0}" if torch.cuda.is_available() else "cpu"


@contextmanager
def joined() -> Iterator[None]:
    """Be a member of the cluster, if there is one."""
    if size() == 1:
        yield
        return
    import torch
    import torch.distributed as distributed

    if device() != "cpu":
        torch.cuda.set_device(device())
    distributed.init_process_group("gloo" if device() == "cpu" else "nccl")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def gather(part: T) -> list[T]:
    """Return every process's `part`, in order."""
    if size() == 1:
        return [part]
    import torch.distributed as distributed

    parts: list[Any] = [None] * size()
    distributed.all_gather_object(parts, part)
    return parts


def from_first(read: Callable[[], T]) -> T:
    """Let the first process alone do something, such as read its own disk, and give everyone the result."""
    result: Any = None
    try:
        result = None if rank() else read()
    except SpikerigError as error:  # the others must hear of it, or they would wait for ever
        result = error
    if isinstance(result := gather(result)[0], SpikerigError):
        raise result
    return cast(T, result)
