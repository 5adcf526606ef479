"""Run a *teacher*, a pretrained ordinary network, on pictures. `distillation.py` lets a spiking model learn from it.

A teacher was trained on other classes, so only its *features* are used: what its last hidden layer makes of a picture.
They are computed once for each teacher and set of pictures, and kept in the user's cache.

The `transformers` library loads it, from the Hugging Face hub or from a folder. That covers timm's models too.
No code that comes with a model is ever run.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from PIL import Image
from safetensors import SafetensorError

from spikerig.models.kernels.precision import has_fast_bfloat16
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.support.files import atomic_write

_BATCH_SIZE = 16


class Teacher:
    """A pretrained network for pictures.

    Args:
        name: Its name on the hub, such as "facebook/dinov2-small", or a folder that holds such a model.

    Example:
        >>> features = Teacher("timm/resnet18.a1_in1k").features(pictures, torch.device("cpu"))
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._model, self._preprocessor = _load(name)

    def features(self, pictures: Array, device: torch.device) -> Array:
        """Return a row of features for each of the `pictures`, which are bytes of (samples, 1 or 3, H, W)."""
        path = self._cache_file(pictures)
        with suppress(OSError, ValueError, EOFError):  # a file that is missing or damaged is made anew
            cached: Array = np.load(path)
            return cached
        features = self._compute(pictures, device)
        with suppress(OSError, InputError):  # training works without a cache too
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                np.save(file, features)
        return features

    def _cache_file(self, pictures: Array) -> Path:
        """Name the file by the teacher's weights and by the pictures, so that it can never be out of date."""
        sha = hashlib.sha256(f"{self._preprocessor.to_json_string()} {pictures.shape}".encode())
        for tensor in self._model.state_dict().values():
            sha.update(tensor.cpu().numpy().tobytes())
        for picture in pictures:
            sha.update(picture.tobytes())
        return platformdirs.user_cache_path("spikerig") / "teachers" / f"{sha.hexdigest()}.npy"

    @torch.no_grad()
    def _compute(self, pictures: Array, device: torch.device) -> Array:
        model = self._model.to(device, memory_format=torch.channels_last)
        rows = []
        for first in progress.track(range(0, len(pictures), _BATCH_SIZE), "Running the teacher"):
            images = [_as_rgb(picture) for picture in pictures[first : first + _BATCH_SIZE]]
            pixels = self._preprocessor(images, return_tensors="pt")["pixel_values"]
            with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
                hidden = model(pixels.to(device, memory_format=torch.channels_last)).last_hidden_state.float()
            rows.append(_pooled(hidden).cpu().numpy())
        return np.concatenate(rows)


def _as_rgb(picture: Array) -> Image.Image:
    in_colour = np.broadcast_to(picture, (3, *picture.shape[1:]))
    return Image.fromarray(np.moveaxis(in_colour, 0, -1))


def _pooled(hidden: torch.Tensor) -> torch.Tensor:
    """Reduce a layer's output to one row for each picture.

    A convolutional network's is (samples, C, H, W). A transformer's is (samples, tokens, C), and many models sum the
    picture up in the first token, so that one is kept beside the mean.
    """
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    return torch.cat([hidden[:, 0], hidden.mean(1)], dim=1)


def _load(name: str) -> tuple[Any, Any]:
    """Return a teacher's model, and the preprocessor that resizes and normalises pictures for it."""
    try:
        import transformers
    except ImportError:
        raise InputError("--teacher needs transformers and timm: pip install 'spikerig[teachers]'.") from None

    try:
        with _quiet(transformers.logging):
            preprocessor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            model, loading = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        cause, _, _ = str(error).strip().partition("\n")
        raise InputError(
            f"The teacher '{name}' must be a model for pictures, on the Hugging Face hub or in a folder: {cause}"
        ) from None

    # transformers makes up any weights that a file lacks. A pooler comes after the layer that is read here.
    missing = sorted(key for key in loading["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise InputError(f"The teacher '{name}' lacks {len(missing)} of its weights, such as {missing[0]}.")
    model = getattr(model, "vision_model", model)  # such as CLIP, which takes text too
    if model.main_input_name != "pixel_values":
        raise InputError(f"The teacher '{name}' does not take pictures.")
    return model.eval(), preprocessor


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Keep transformers from listing the weights that are left unused, which a teacher's classifier always is."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
