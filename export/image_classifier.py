"""A Transformers image classifier. Its resizing and normalisation go into the bundle.

The same at a shell: edgeuq export MODEL --add-dropout 0.1 -o images.edgeuq
"""

import sys

from PIL import Image

import edgeuq
from edgeuq.export import export

# ResNet and ViT are trained without dropout, so there is none to sample unless it is added.
source = sys.argv[1] if sys.argv[1:] else "microsoft/resnet-50"
result = export(source, "images.edgeuq", force=True, add_dropout=0.1)
picture = Image.effect_mandelbrot((320, 240), (-2, -1.2, 1, 1.2), 50)  # or an image file's path
scores = edgeuq.load(result.path).score([picture], method="mc")
print(scores.prediction, scores.uncertainty)
