"""Your own image network. `preprocess` says what your data loader did to each image."""

from PIL import Image
from torch import nn

import edgeuq
from edgeuq.export import export

# Stands in for your trained model.
features = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
model = nn.Sequential(*features, nn.Dropout(0.3), nn.Linear(8, 2))

# As torchvision's Resize(72), CenterCrop(64), ToTensor() and Normalize(mean, std).
preprocess = {"resize": 72, "size": 64, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
result = export(model, "cnn.edgeuq", force=True, preprocess=preprocess, labels=["cat", "dog"])
scores = edgeuq.load(result.path).score([Image.new("RGB", (120, 90), "orange")], method="mc")
print(scores.prediction, scores.uncertainty)
