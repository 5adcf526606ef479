"""The models that `train` offers, by name. This module loads without torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from spikerig.models.architectures.recurrent import config as recurrent_config
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.architectures.sew import config as sew_config
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.support.errors import check_choice

if TYPE_CHECKING:
    from spikerig.models.architectures.recurrent.model import RecurrentNet
    from spikerig.models.architectures.sew.model import SewResNet
    from spikerig.models.ir.network import Network

    # Besides being `Trainable`, each has a `config`, its `bits`, and the methods `activity` and `adopt`.
    Model: TypeAlias = SewResNet | RecurrentNet

Config: TypeAlias = SewConfig | RecurrentConfig

_CONFIGS: dict[str, type[Config]] = {
    **dict.fromkeys(sew_config.ARCHITECTURES, SewConfig),
    recurrent_config.NAME: RecurrentConfig,
}


def config_class(name: str) -> type[Config]:
    """Return the class of the settings of the model that is called `name`."""
    check_choice("model", name, _CONFIGS)
    return _CONFIGS[name]


def rebuild(config: Config, floats: Network, bits: int) -> Model:
    """Return a model like the one that was lowered to the network `floats`, but with random weights."""
    (port,) = floats.inputs.values()
    if isinstance(config, RecurrentConfig):
        from spikerig.models.architectures.recurrent.lowering import Task
        from spikerig.models.architectures.recurrent.model import RecurrentNet

        return RecurrentNet(config, Task.of(floats), bits)
    from spikerig.models.architectures.sew.model import SewResNet

    return SewResNet(config, port, floats.classes, bits, floats.encoder)


def input_bits(config: Config, floats: Network) -> int:
    """Return the bits to which a model rounds the input of its float network."""
    (port,) = floats.inputs.values()
    return recurrent_config.input_bits(port) if isinstance(config, RecurrentConfig) else sew_config.INPUT_BITS
