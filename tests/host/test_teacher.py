"""Learning from a pretrained ordinary network. All but one of the teachers here are tiny, and have random weights."""

import json

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_images

import spikerig
from spikerig.host.learning import teacher
from spikerig.host.learning.distillation import soft_targets
from spikerig.host.learning.runs import Run
from spikerig.host.learning.teacher import Teacher

CPU = torch.device("cpu")
QUICK = {"model": "sew-tiny", "width": 4, "epochs": 2, "device": "cpu"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(teacher.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


def save_teacher(folder, kind="resnet", seed=0):
    import transformers

    torch.manual_seed(seed)
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic")
    else:
        sizes = {"hidden_size": 6, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
        config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def crops(n, side=8):
    """Return crops of scikit-learn's two photographs, and which one each is from."""
    photos = np.stack(load_sample_images().images)[:, ::4, ::4].transpose(0, 3, 1, 2)
    labels = np.arange(n) % 2
    corners = np.random.default_rng(0).integers(0, 100 - side, (n, 2))
    pictures = [photos[i, :, y : y + side, x : x + side] for i, (y, x) in zip(labels, corners, strict=True)]
    return np.stack(pictures), labels


@pytest.fixture
def data(tmp_path):
    pictures, labels = crops(120)
    np.savez(tmp_path / "crops.npz", x=pictures, y=labels)
    return tmp_path / "crops.npz"


@pytest.mark.parametrize("kind", ["resnet", "vit"])
@pytest.mark.parametrize("n_channels", [1, 3])
def test_each_picture_gets_the_same_features_each_time(tmp_path, cache, kind, n_channels):
    folder = save_teacher(tmp_path / "teacher", kind)
    pictures = crops(20)[0][:, :n_channels]
    features = Teacher(folder).features(pictures, CPU)
    assert features.shape == (20, 12)
    assert len(np.unique(features, axis=0)) == 20

    (file,) = cache.rglob("*.npy")
    file.write_bytes(file.read_bytes()[:200])  # a damaged cache is made anew
    np.testing.assert_array_equal(Teacher(folder).features(pictures, CPU), features)


def test_features_are_computed_again_only_for_other_weights_or_pictures(tmp_path, monkeypatch):
    computed = []
    compute = Teacher._compute
    monkeypatch.setattr(Teacher, "_compute", lambda *arguments: computed.append(1) or compute(*arguments))
    folder = save_teacher(tmp_path / "teacher")
    pictures, _ = crops(4)
    for given, expected in (pictures, 1), (pictures.copy(), 1), (pictures[::-1], 2):
        Teacher(folder).features(given, CPU)
        assert len(computed) == expected
    Teacher(save_teacher(tmp_path / "teacher", seed=1)).features(pictures, CPU)
    assert len(computed) == 3


def test_the_targets_say_which_classes_are_alike_and_ignore_the_validation_split():
    labels = np.arange(90) % 3
    centres = np.array([[4, 0, 0], [4, 2, 0], [-4, 0, 0]])  # classes 0 and 1 are neighbours
    features = centres[labels] + np.random.default_rng(0).normal(0, 0.3, (90, 3))
    learned = np.arange(60)
    targets = soft_targets(features, labels, learned, n_classes=4)
    np.testing.assert_allclose(targets[learned].sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_array_equal(targets[learned].argmax(axis=1), labels[learned])
    assert (targets[:60:3, 1] > 2 * targets[:60:3, 2]).all()
    assert not targets[:, 3].any()

    features[60:] = np.nan
    labels[60:] = 3
    np.testing.assert_array_equal(soft_targets(features, labels, learned, n_classes=4), targets)


def test_a_taught_run_differs_and_says_so_as_do_those_made_from_it(cli, tmp_path, data):
    folder = save_teacher(tmp_path / "teacher")
    words = ["train", "--data", data, "--model", "sew-tiny", "--width", 4, "--epochs", 2, "--label-smoothing", 0]
    plain = cli(*words, "--mixup", 0.2, "--out", tmp_path / "plain")
    taught = cli(*words, "--mixup", 0.2, "--teacher", folder, "--out", tmp_path / "taught")
    assert (plain.data["teacher"], taught.data["teacher"]) == (None, folder)
    assert Run.open(tmp_path / "plain").network().digest != Run.open(tmp_path / "taught").network().digest

    assert spikerig.train(data, tmp_path / "later", pretrain=tmp_path / "taught", epochs=1).info.teacher == folder
    assert spikerig.evolve(tmp_path / "taught", tmp_path / "evolved", generations=1).info.teacher == folder


def test_a_teacher_that_cannot_serve_is_refused_with_the_cause(tmp_path, data):
    def refusal(folder, data=data, options=QUICK):
        with pytest.raises(spikerig.InputError) as error:
            spikerig.train(data, tmp_path / "run", teacher=folder, **options)
        return str(error.value)

    folder = tmp_path / "teacher"
    folder.mkdir()
    assert "must be a model for pictures" in refusal(folder)
    save_teacher(folder)
    assert "images of bytes" in refusal(folder, "digits")
    assert "not for an RSNN" in refusal(folder, "digits", {"model": "rsnn"})

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"depths": [1, 2]}))
    assert "of its weights" in refusal(folder)
    (folder / "model.safetensors").write_bytes(b"\0" * 99)
    assert "must be a model for pictures" in refusal(folder)


def test_code_that_comes_with_a_teacher_is_never_run(tmp_path):
    folder = tmp_path / "teacher"
    save_teacher(folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own_classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own_classes}))
    with pytest.raises(spikerig.InputError, match="custom code"):
        Teacher(str(folder))
    assert not (tmp_path / "ran").exists()


def test_a_teacher_from_the_hub_tells_two_photographs_apart():
    from huggingface_hub import hf_hub_download

    name = "timm/resnet18.a1_in1k"
    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    pictures, labels = crops(8, side=90)
    features = Teacher(name).features(pictures, CPU)
    distances = np.linalg.norm(features[:, None] - features, axis=2) + 1e9 * np.eye(8)
    np.testing.assert_array_equal(labels[distances.argmin(axis=1)], labels)
