"""A GAN with a loop of its own and two optimizers. The lines marked `# added` make it resumable.

python examples/gan.py DIRECTORY              # a plain script
python examples/gan.py DIRECTORY --workers 3  # the same function under TorchTrainer
"""

import argparse
import os

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

import unbroken  # added


def train(config):
    torch.manual_seed(0)
    data = TensorDataset(nn.functional.normalize(torch.randn(1000, 2)))
    generator = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
    critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    if torch.distributed.is_initialized():
        generator, critic = map(nn.parallel.DistributedDataParallel, (generator, critic))
        torch.manual_seed(torch.distributed.get_rank())
    opt_g = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.99))
    opt_c = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.99))

    loader = unbroken.SeekableLoader(data, batch_size=32)  # added
    objects = {"generator": generator, "critic": critic, "opt_g": opt_g, "opt_c": opt_c}  # added
    with unbroken.Checkpointer(config["directory"], objects) as checkpoints:  # added
        for step, (real,) in loader.steps(checkpoints.step, config["steps"]):  # added
            fake = generator(torch.randn(len(real), 8))
            on_real, on_fake = critic(torch.cat([real, fake.detach()])).chunk(2)
            opt_c.zero_grad()
            (softplus(-on_real) + softplus(on_fake)).mean().backward()
            opt_c.step()

            opt_g.zero_grad()
            softplus(-critic(fake)).mean().backward()
            opt_g.step()

            if step % 100 == 0 or step == config["steps"]:  # added
                checkpoints.save(step)  # added


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    directory = arguments.directory
    if "://" not in directory:
        directory = os.path.realpath(directory)  # Ray's workers start in another directory
    config = {"directory": directory, "steps": arguments.steps}
    if arguments.workers:
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        # Ray would otherwise start itself, and listen on every network interface.
        with unbroken.ray_session(cpus=arguments.workers) as torch_config:
            TorchTrainer(
                train,
                train_loop_config=config,
                torch_config=torch_config,
                scaling_config=ScalingConfig(num_workers=arguments.workers),
                run_config=RunConfig(failure_config=FailureConfig(max_failures=3)),
            ).fit()
    else:
        train(config)
    print(f"Step {arguments.steps} is saved in {arguments.directory}")
