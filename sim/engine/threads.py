"""Counters through which the threads of one kernel wait for each other, with no lock and without the interpreter.

A counter is one element of an int64 array. One thread calls `increment` when it has done something, and others
`wait_until` the counter shows it. They then see all that the first thread wrote before.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from numba import config, njit, types
from numba.extending import intrinsic

from spikerig.support.arrays import Array
from spikerig.support.llvm import INT32, call_by_name, plain_arguments

# Starts a function on the threads that are idle, and does not wait for them. The function shares its work out itself.
Recruit: TypeAlias = Callable[[Callable[[], None]], None]

CAN_YIELD = os.name == "posix"  # whether a waiting thread can give its core to another
MOST_PER_SAMPLE = 8  # the most threads that work on one sample
N_PER_SAMPLE: int = min(config.NUMBA_NUM_THREADS, MOST_PER_SAMPLE)
CACHE_LINE = 8  # 64-bit numbers in one cache line. Threads that write to the same line slow each other down.
NO_TICKET = -1
_READS_BEFORE_YIELDING = 2**16  # some tens of microseconds
_READS_BEFORE_LEAVING = 2**22  # about a millisecond


@njit(_nrt=False, forceinline=True)
def wait_until(counters: Array, i: int, least: int) -> None:
    """Spin until `counters[i]` reaches `least`."""
    n_reads = 0
    while _read_afresh(counters, i) < least:
        n_reads += 1
        if n_reads % _READS_BEFORE_YIELDING == 0:
            _yield_core()  # on a busy machine, the thread that is awaited may need this core


@njit(_nrt=False, forceinline=True)
def linger(counters: Array, i: int, known: int) -> int:
    """Spin until `counters[i]` passes `known`, but only for a short while. Return what it then is."""
    for _ in range(_READS_BEFORE_LEAVING // _READS_BEFORE_YIELDING):
        for _ in range(_READS_BEFORE_YIELDING):
            count = _read_afresh(counters, i)
            if count > known:
                return count
        _yield_core()
    return known


@njit(_nrt=False, forceinline=True)
def draw_ticket(counters: Array, i: int, n_tickets: int) -> int:
    """Do as `increment` does, unless `counters[i]` has reached `n_tickets`. Then return NO_TICKET."""
    while True:
        ticket = _read_afresh(counters, i)
        if ticket >= n_tickets:
            return NO_TICKET
        if _increment_from(counters, i, ticket):
            return ticket


@njit(_nrt=False, forceinline=True)
def increment(counters: Array, i: int) -> int:
    """Add 1 to `counters[i]` atomically, and return what it was."""
    return add(counters, i, 1)


@intrinsic
def add(typing_context: Any, counters: Any, i: Any, amount: Any) -> Any:
    """Add `amount` to `counters[i]` atomically, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, index, term = plain_arguments(context, builder, signature, args)
        return builder.atomic_rmw("add", builder.gep(data, [index]), term, "acq_rel")

    return types.int64(counters, types.int64, types.int64), generate


@intrinsic
def _increment_from(typing_context: Any, counters: Any, i: Any, expected: Any) -> Any:
    """Add 1 to `counters[i]` atomically if it is `expected`, and tell whether it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, index, old = plain_arguments(context, builder, signature, args)
        new = builder.add(old, old.type(1))
        old_and_success = builder.cmpxchg(builder.gep(data, [index]), old, new, "acq_rel", "acquire")
        return builder.extract_value(old_and_success, 1)

    return types.boolean(counters, types.int64, types.int64), generate


@intrinsic
def _read_afresh(typing_context: Any, counters: Any, i: Any) -> Any:
    """Read `counters[i]` atomically, so that the compiler cannot move the read out of a loop."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, index = plain_arguments(context, builder, signature, args)
        return builder.load_atomic(builder.gep(data, [index]), "acquire", align=8)

    return types.int64(counters, types.int64), generate


@intrinsic
def _yield_core(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if CAN_YIELD:
            call_by_name(builder, "sched_yield", INT32)
        return context.get_dummy_value()

    return types.void(), generate
