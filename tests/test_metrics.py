import pytest

from unbroken.checkpointing.metrics import Metric


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("val_loss", "raw"),
        ("val_loss_ema", "ema"),
        ("train_eval_kl_ema12", "ema12"),
        ("val_email", "raw"),
        ("train_code_ema", "raw"),
        ("lr", "raw"),
    ],
)
def test_a_name_gives_its_weights_and_reads_back(name, weights):
    assert (Metric.parse(name).weights, str(Metric.parse(name))) == (weights, name)
