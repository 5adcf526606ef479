import numpy as np
import onnx
import onnxruntime
import pytest
from networks import chain, images, sew, spikes

import spikerig


def run_file(net, x, path):
    spikerig.export(net, path)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    return onnxruntime.InferenceSession(path).run(["output"], {next(iter(net.inputs)): x.astype(np.float32)})[0]


@pytest.mark.parametrize("steps", [3, 5])
def test_an_integer_file_classifies_raw_pixels_exactly(steps, tmp_path):
    net, x = sew("add", "lif").integer_network(), images((steps, 2, 7, 10))
    np.testing.assert_array_equal(run_file(net, x, tmp_path / "net.onnx"), spikerig.run(net, x).output)


def test_a_float_file_runs_too(tmp_path):
    net = chain(delay=2, voltage_decay=0.9, current_decay=0.3, refractory=1)
    expected = spikerig.run(net, spikes(net)).output
    assert expected.any()
    np.testing.assert_array_equal(run_file(net, spikes(net), tmp_path / "net.onnx"), expected)
