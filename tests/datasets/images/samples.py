"""Small files to load, and a way to read back what was loaded."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from unbroken.datasets.batches import Batches, BatchRequest

IMAGES = np.random.RandomState(0).randint(0, 256, (20, 6, 5, 3), np.uint8)
LABELS = np.arange(20) // 5


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    image.save(file, kind, **options)
    return file.getvalue()


def write(root, files):
    for name, data in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)
    return root


def in_class_folders():
    return {f"{LABELS[i]}/{i:02d}.png": encoded(image) for i, image in enumerate(IMAGES)}


def contents(dataset):
    """The images, channels last, and the labels, fetched as the training loop fetches them."""
    images, labels = Batches(dataset)[BatchRequest((0,), np.arange(len(dataset)))].batch
    return images.permute(0, 2, 3, 1).tolist(), labels.tolist()


def expected(images=IMAGES, labels=LABELS):
    """Of 20 examples, numbers 1 and 16 are held out. Stored runs depend on that choice."""
    held_out = np.isin(np.arange(20), [1, 16])
    return [(images[rows].tolist(), labels[rows].tolist()) for rows in (~held_out, held_out)]
