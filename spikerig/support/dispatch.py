"""Call a compiled kernel without Numba's choice of a version for the arguments' types.

That choice looks at every array in every tuple, and for a large kernel takes ten times as long as the call itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from numba import typeof


def version_for(kernel: Any, *arguments: object) -> Callable[..., Any]:
    """Return the version of a Numba `kernel` for the types of these `arguments`. It is compiled if need be.

    The version checks no types. So call it only with these very arrays and tuples; plain numbers may change.
    """
    return cast(Callable[..., Any], kernel.compile(tuple(typeof(argument) for argument in arguments)))
