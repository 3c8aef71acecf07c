"""Optuna proposes trainings on the digits, and ASHA stops the poor ones early."""

from ray import tune

recipe = "edm"
settings = {"max_steps": 1350, "ema_rampup_ratio": None, "sample_every_updates": None}
space = {
    "lr": tune.loguniform(2e-4, 3e-2),
    "warmup_steps": tune.randint(0, 150),
    "dropout": tune.uniform(0.0, 0.3),
    "ema_halflife_kimg": tune.loguniform(0.5, 20),
}
search = "optuna"
samples = 18
asha = {"grace_steps": 150, "reduction_factor": 3}
