"""The check with which a file writer refuses any type of population or projection that its format cannot hold."""

from __future__ import annotations

from collections.abc import Collection

from spikerig.models.ir.network import Network
from spikerig.support.errors import UnsupportedError


def check_kinds(
    net: Network, kinds: Collection[type], file_description: str, later_fields: Collection[str] = ()
) -> None:
    """Refuse, by name, the first population or projection whose exact type is not in `kinds`.

    A subclass is refused too, since it may behave in a way that the file would not record.

    Args:
        net: The network that is about to be written.
        kinds: The types of population and projection that the format can hold.
        file_description: The start of the message, as in "A NIR graph".
        later_fields: Which of the kinds' `later_fields` the format can hold.
    """
    for plastic in net.plastic.values():
        if type(plastic) not in kinds:
            raise UnsupportedError(f"{file_description} cannot hold {plastic}, which learns by STDP.")

    for name, population in net.populations.items():
        for field in population.later_fields_in_use:
            if field not in later_fields:
                raise UnsupportedError(f"{file_description} cannot hold the {field} of '{name}'.")

    parts: list[tuple[str, object]] = [(f"'{name}'", population) for name, population in net.populations.items()]
    parts += [(str(projection), projection) for projection in net.projections]
    for label, part in parts:
        if type(part) not in kinds:
            known = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise UnsupportedError(
                f"{file_description} cannot hold {label}, whose kind is {type(part).__name__}. It can hold: {known}."
            )
