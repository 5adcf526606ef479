"""The models that `train` offers, by name. This module loads without torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from spikerig.models.architectures.recurrent import config as recurrent_config
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.architectures.sew import config as sew_config
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.models.architectures.tunable.config import TunedConfig
from spikerig.support.errors import check_choice

if TYPE_CHECKING:
    from spikerig.models.architectures.recurrent.model import RecurrentNet
    from spikerig.models.architectures.sew.model import SewResNet
    from spikerig.models.architectures.tunable.model import TunedNet
    from spikerig.models.ir.network import Network

    # Besides being `Trainable`, each has a `config`, its `bits`, and the methods `activity` and `adopt`.
    Model: TypeAlias = SewResNet | RecurrentNet
    # A run may also hold a network that was fine-tuned. Its model has no `adopt`, since its grid is fixed.
    RunModel: TypeAlias = Model | TunedNet

Config: TypeAlias = SewConfig | RecurrentConfig
RunConfig: TypeAlias = Config | TunedConfig

_CONFIGS: dict[str, type[Config]] = {
    **dict.fromkeys(sew_config.ARCHITECTURES, SewConfig),
    recurrent_config.NAME: RecurrentConfig,
}


def config_class(name: str) -> type[Config]:
    """Return the class of the settings of the model that is called `name`."""
    check_choice("model", name, _CONFIGS)
    return _CONFIGS[name]


def read_config(fields: Mapping[str, Any]) -> RunConfig:
    """Return the settings of a run's model, from their `fields` in its file."""
    if fields["model"] == TunedConfig.model:
        return TunedConfig(**fields)
    return config_class(fields["model"])(**fields)


def rebuild(config: RunConfig, floats: Network, bits: int) -> RunModel:
    """Return a model like the one that was lowered to the network `floats`, for its weights to be loaded into."""
    if isinstance(config, TunedConfig):
        from spikerig.models.architectures.tunable.model import TunedNet

        return TunedNet(floats, config, bits)
    (port,) = floats.inputs.values()
    if isinstance(config, RecurrentConfig):
        from spikerig.models.architectures.recurrent.lowering import Task
        from spikerig.models.architectures.recurrent.model import RecurrentNet

        return RecurrentNet(config, Task.of(floats), bits)
    from spikerig.models.architectures.sew.model import SewResNet

    return SewResNet(config, port, floats.classes, bits, floats.encoder)


def input_bits(config: RunConfig, floats: Network) -> int:
    """Return the bits to which a model rounds the input of its float network."""
    if isinstance(config, TunedConfig):
        return max(config.input_bits.values())
    (port,) = floats.inputs.values()
    return recurrent_config.input_bits(port) if isinstance(config, RecurrentConfig) else sew_config.INPUT_BITS
