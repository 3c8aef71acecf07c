"""Encode images once with a frozen autoencoder, so that `flow` need not do so in every step.

python examples/latents.py ~/photos latents --vae stabilityai/sd-vae-ft-mse --image-size 256
unbroken train flow data=latents latent_column=latent vae=stabilityai/sd-vae-ft-mse
"""

import argparse

from torch import nn

import unbroken
from train_fns.pretrained import LatentCoder


class Encode(nn.Module):
    def __init__(self, vae, shape, classes):
        super().__init__()
        self.coder, self.classes = LatentCoder(vae, shape), classes

    def forward(self, batch):
        images, targets = batch
        columns = {"latent": self.coder.encode(images / 127.5 - 1).half()}
        if isinstance(targets[0], str):
            columns["caption"] = targets
        elif self.classes:
            columns["label"] = [self.classes[label] for label in targets.tolist()]
        return columns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--vae", required=True)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--captions", action="store_true")
    parser.add_argument("--local", action="store_true")
    given = parser.parse_args()

    sets = unbroken.load_images(given.data, image_size=given.image_size, captions=given.captions)
    encode = Encode(given.vae, sets[0].shape, sets[0].classes)
    unbroken.precompute(sets, encode, given.out, local=given.local)
