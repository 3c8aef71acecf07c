"""Small files to load, and a way to read back what was loaded."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from unbroken.batches.loading import Batches, Request

IMAGES = np.random.RandomState(0).randint(0, 256, (20, 6, 5, 3), np.uint8)
LABELS = np.arange(20) // 5


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, kind, **options
    )
    return file.getvalue()


def write(root, files):
    for name, data in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)
    return root


def in_class_folders():
    return {f"{LABELS[i]}/{i:02d}.png": encoded(image) for i, image in enumerate(IMAGES)}


def contents(dataset):
    """Channels last, and fetched as the training loop does."""
    images, labels = Batches(dataset)[Request((0,), np.arange(len(dataset)))]
    return images.permute(0, 2, 3, 1).tolist(), labels.tolist()


def expected(images=IMAGES, labels=LABELS):
    """Of 20 examples, these two are held out. Stored runs depend on it."""
    held_out = np.isin(np.arange(20), [1, 16])
    return [(images[rows].tolist(), labels[rows].tolist()) for rows in (~held_out, held_out)]
