"""Train your own SpikingJelly model, take it to Lava, and check every spike on the way."""

import torch
from sklearn.datasets import load_digits
from spikingjelly.activation_based import functional, layer, neuron
from torch import nn

import spikerig

STEPS = 4

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
model = nn.Sequential(
    layer.Conv2d(1, 16, 3, padding=1, bias=False),
    layer.BatchNorm2d(16),
    neuron.LIFNode(decay_input=False),
    layer.MaxPool2d(2),
    layer.Flatten(),
    layer.Linear(16 * 4 * 4, 10),
)
functional.set_step_mode(model, "m")

optimizer = torch.optim.Adam(model.parameters(), 0.01)
for batch in torch.randint(1500, (150, 32)):
    logits = model(images[batch].repeat(STEPS, 1, 1, 1, 1)).mean(0)
    optimizer.zero_grad()
    nn.functional.cross_entropy(logits, labels[batch]).backward()
    optimizer.step()
    functional.reset_net(model)

original = spikerig.from_torch(model, images[:8], steps=STEPS)
net = spikerig.quantize(original, chip="loihi2")
net.save("digits.snn")

report = spikerig.conform(net, images[1500:], ["lava"], labels=labels[1500:], original=original)
print(report)
for score in report.scores:
    print(f"{score.stage}: {score.accuracy:.1%} correct, and {score.agreement:.1%} as the float network answers")
raise SystemExit(0 if report.conforms else 1)
