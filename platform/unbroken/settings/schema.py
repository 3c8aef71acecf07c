"""How settings and recipe options are declared, and every setting of the platform."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    model_validator,
)
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Count
from pydantic.fields import FieldInfo

from unbroken.settings.duration import Duration

NAMED_FEATURES = ("pixels", "inception", "dinov2", "dinov2-large")

T = TypeVar("T")

_FREE = "free to change on resume"
_CHANGEABLE = "may change in mid-run"

Free = Annotated[T, _FREE]
"""`Free[float]` declares an option that never touches training, so a resume may change it."""

Changeable = Annotated[T, _CHANGEABLE]
"""`Changeable[float]` declares an option that `changes` may set. Read it anew in every step."""


class Options(BaseModel):
    """A recipe's own typed options, declared as the fields of a pydantic model."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        protected_namespaces=(),
    )


def default_of(field: FieldInfo) -> Any:
    """None if there is none. Raises ValueError if it is made from other fields."""
    return None if field.is_required() else field.get_default(call_default_factory=True)


def is_declared_free(owner: type[Options], key: str) -> bool:
    metadata: list[Any] = owner.model_fields[key].metadata
    return _FREE in metadata


def is_declared_changeable(owner: type[Options], key: str) -> bool:
    metadata: list[Any] = owner.model_fields[key].metadata
    return _CHANGEABLE in metadata


def _one_or_distinct(values: Any) -> Any:
    if not isinstance(values, tuple):
        return values
    if not values:
        raise ValueError("the list is empty; write null to turn it off")
    if len(set(values)) < len(values):
        raise ValueError("a value is in the list twice")
    return values[0] if len(values) == 1 else values


_OneOrDistinct = AfterValidator(_one_or_distinct)
Rate = Annotated[float, Field(ge=0, lt=1)]
Width = Annotated[float, Field(gt=0, le=0.28)]  # no power EMA is wider
Steps = Annotated[
    tuple[Count, ...] | None,
    BeforeValidator(lambda steps: [steps] if isinstance(steps, int) else steps),
    AfterValidator(lambda steps: tuple(sorted(set(steps or ()))) or None),
]
Length = Annotated[
    str | None, BeforeValidator(lambda text: None if text is None else str(Duration.parse(text)))
]
Trackers = Annotated[
    tuple[Literal["wandb", "mlflow"], ...] | None,
    BeforeValidator(lambda names: names.split(",") if isinstance(names, str) else names),
    AfterValidator(lambda names: tuple(sorted(set(names or ()))) or None),
]


def _setting(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


class Settings(Options):
    """A setting that is marked `Free` may change on resume. The others decide the weights.

    Of those, the `Changeable` ones may take new values in mid-run, through `changes`.
    """

    max_steps: Count = _setting(
        1000, "Updates in the run. A resume may raise it where that leaves the past unchanged."
    )
    duration: Length = _setting(
        None, "`3epochs`, `200000kimg` or `2e9tokens`, in place of `max_steps`."
    )
    batch_size: Changeable[Count] = _setting(64, "Examples per update, over all workers.")
    microbatches: Changeable[Count] = _setting(
        1, "How many microbatches a batch is cut into. A new run defaults to its worker count."
    )
    seed: NonNegativeInt = _setting(0, "Seeds the initial weights, the data order and all noise.")
    data: str | None = _setting(None, "Where the data is, for recipes that take a path or URI.")
    splits: dict[Literal["train", "validation"], str | tuple[str, ...]] | None = _setting(
        None, "The files or folders of `data` for `train` and `validation`, if names do not say."
    )
    data_rules: Literal[1, 2] = _setting(
        1, "The version of the rules that turn `data` into examples. A new run defaults to 2."
    )
    shuffle: bool = _setting(True, "Use a new order in each epoch.")
    shuffle_window: Count | None = _setting(
        None, "For shards: the blocks that are shuffled together. 128 or 4 a microbatch if null."
    )
    skip_damaged: Free[bool] = _setting(
        False, "For shards: leave out and count examples that cannot be decoded, and go on."
    )
    drop_last: bool = _setting(False, "Leave out the short batch at the end of each epoch.")
    loader_workers: Free[NonNegativeInt] = _setting(0, "Processes per worker that prefetch data.")

    lr: Changeable[NonNegativeFloat] = _setting(1e-3, "Peak learning rate.")
    betas: tuple[Rate, Rate] = _setting((0.9, 0.999), "AdamW's betas.")
    eps: Positive = _setting(1e-8, "AdamW's epsilon.")
    weight_decay: Changeable[NonNegativeFloat] = _setting(
        0.0, "AdamW's weight decay, on every parameter."
    )
    max_grad_norm: Changeable[Positive | None] = _setting(
        None, "Clip the gradients' joint L2 norm to this."
    )
    diverge_after_skips: Free[Count | None] = _setting(
        25, "End the run after this many non-finite steps in a row, or in over a tenth of it."
    )

    changes: dict[NonNegativeInt, dict[str, Any]] | None = _setting(
        None, "`{STEP: {KEY: VALUE}}`: the values that hold once STEP steps are done."
    )
    skip_steps: Steps = _setting(None, "Steps whose batch and update are left out, from 1.")
    skip_spike_ratio: Changeable[Annotated[float, Field(gt=1)] | None] = _setting(
        None, "Skip an update whose gradient norm is this many times the median of the last 50."
    )
    early_stop_patience: Free[Count | None] = _setting(
        None, "Finish after this many validations in a row without a better `keep_best_metric`."
    )

    buffer_rule: Literal["first", "mean"] = _setting(
        "first", "Keep the buffers of the `first` microbatch, or the `mean` of floating-point ones."
    )

    lr_schedule: Changeable[Literal["constant", "cosine", "linear", "inverse_sqrt", "wsd"]] = (
        _setting(
            "constant",
            "What follows the warmup: `constant`, `cosine`, `linear`, `inverse_sqrt` or `wsd`.",
        )
    )
    lr_final_ratio: Changeable[float] = _setting(
        0.1, "Where `cosine`, `linear` and `wsd` end, as a share of `lr`.", ge=0, le=1
    )
    lr_decay_fraction: Changeable[float] = _setting(
        0.1, "The last share of `max_steps`, in which `wsd` decays.", ge=0, le=1
    )
    lr_reference_steps: Changeable[Count | None] = _setting(
        None, "Where `inverse_sqrt` begins to decay. At the warmup's end if null."
    )
    warmup_steps: Changeable[NonNegativeInt | None] = _setting(
        None, "Linear warmup from 0, in updates."
    )
    lr_rampup_kimg: Changeable[NonNegativeFloat | None] = _setting(
        None, "Linear warmup from 0, in kimg."
    )

    ema_halflife_kimg: Changeable[
        Annotated[Positive | tuple[Positive, ...] | None, _OneOrDistinct]
    ] = _setting(500.0, "EMA half-life in kimg, or a list of them.")
    ema_rampup_ratio: Changeable[Positive | None] = _setting(
        0.05, "Limit each half-life to this share of the examples seen so far."
    )
    ema_rate: Changeable[Annotated[Rate | tuple[Rate, ...] | None, _OneOrDistinct]] = _setting(
        None, "A fixed EMA rate per update, or a list of them, in place of half-lives."
    )
    ema_rate_warmup: Changeable[bool] = _setting(
        False, "Limit update k's `ema_rate` to (k + 1) / (k + 10)."
    )
    ema_sigma_rel: Changeable[Annotated[Width | tuple[Width, ...] | None, _OneOrDistinct]] = (
        _setting(
            None, "Relative widths of power EMAs to keep besides the others, for `unbroken ema`."
        )
    )
    ema_snapshots: Free[Count | None] = _setting(
        100, "Keep a snapshot of the `ema_sigma_rel` EMAs at about this many evenly spaced steps."
    )

    precision: Literal["fp32", "tf32", "bf16", "fp16"] = _setting(
        "tf32",
        "`fp32`, `tf32` (which is `fp32` on a CPU), or autocast to `bf16` or to `fp16` with loss "
        "scaling.",
    )
    compile: bool = _setting(False, "Train the model through `torch.compile`.")
    cuda_graph: Free[bool] = _setting(
        False, "On a GPU, replay each microbatch's passes from a CUDA graph, with the same bits."
    )
    sharding: Free[Literal["none", "optimizer", "model"]] = _setting(
        "none",
        "Split `optimizer` state and EMAs among the workers, or the `model` too. "
        "A resume may switch only between `none` and `optimizer`.",
    )
    threads: Count = _setting(
        1, "Threads per worker, for torch and NumPy. The count changes the bits."
    )
    deterministic: bool = _setting(
        True, "Allow only deterministic kernels. Without it, GPU runs are not exact."
    )

    val_every_updates: Free[Count | None] = _setting(
        1000, "Validate and save at multiples of this, besides at the end."
    )
    val_extra_steps: Free[tuple[NonNegativeInt, ...] | None] = _setting(
        None, "More steps to validate and save at. 0 is the untrained model."
    )
    val_seed: Free[NonNegativeInt] = _setting(0, "Seeds the noise of validation and samples.")
    val_batch_size: Free[Count | None] = _setting(
        None,
        "Examples per validation pass. If null, a microbatch, or for a whole-batch loss a batch. "
        "It changes their noise.",
    )
    log_loss_every_epochs: Free[Count | None] = _setting(
        None, "Write a loss-only row after every so many epochs."
    )

    eval_features: Free[str | None] = _setting(
        None, "Also score samples at each validation, in `pixels`, `inception` or other features."
    )
    eval_samples: Free[int] = _setting(2000, "Samples to draw for those scores.", ge=4)
    eval_real_images: Free[Annotated[int, Field(ge=4)] | None] = _setting(
        None, "Training images to compare them with, at most. If null, as many, or all for FID."
    )
    eval_reference: Free[str | None] = _setting(
        None, "Published statistics in place of those images: an `.npz` with `mu` and `sigma`."
    )

    log_every_updates: Free[Count | None] = _setting(50, "Log training statistics this often.")
    trackers: Free[Trackers] = _setting(None, "Also send the log to `wandb`, `mlflow` or both.")
    sample_every_updates: Free[Count | None] = _setting(
        5000, "Draw a preview this often and at the end, if the recipe can sample."
    )
    preview_count: Free[Count] = _setting(64, "Samples in a preview.")
    preview_prompts: Free[tuple[str, ...] | None] = _setting(
        None, "Prompts for the previews, if the recipe's `sample` takes `prompts`."
    )
    sample_batch_size: Free[Count] = _setting(
        128, "Samples drawn at a time. It changes their noise."
    )
    checkpoint_every_updates: Free[Count | None] = _setting(None, "Save at multiples of this.")
    checkpoint_every_seconds: Free[Positive | None] = _setting(
        600.0, "Save when the last checkpoint is this old."
    )
    save_frozen: Free[Literal["always", "once"]] = _setting(
        "always", "Store frozen weights `always`, in every checkpoint, or `once` in the run."
    )
    keep_last: Free[Count | None] = _setting(
        2, "Keep this many of the newest checkpoints. All are kept if null."
    )
    keep_best: Free[NonNegativeInt | None] = _setting(
        1, "Also keep this many with the best `keep_best_metric`."
    )
    keep_best_metric: Free[str | None] = _setting(
        None, "Any value of a validation row. If null, the validation loss of the first EMA."
    )
    keep_best_mode: Free[Literal["min", "max"] | None] = _setting(
        None,
        "Whether the lowest (`min`) or highest (`max`) is best. A recipe's own metric needs it.",
    )
    keep_every_updates: Free[Count | None] = _setting(
        None, "Also save at multiples of this, and never prune those checkpoints."
    )

    audit_every_updates: Free[Count | None] = _setting(
        500, "Compute a microbatch twice and compare the replicas this often. null ends all audits."
    )
    hang_timeout: Free[Positive | None] = _setting(
        1800.0, "Restart the workers after this many seconds without progress. null never does."
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for first, second in EXCLUSIVE_KEYS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"give {first} or {second}, not both; set the other to null")
        if self.microbatches > self.batch_size:
            raise ValueError(
                f"microbatches={self.microbatches} is more than batch_size={self.batch_size}"
            )
        return self


# Each pair sets one thing in two ways. Giving either key overrides a default of the other.
EXCLUSIVE_KEYS = (("warmup_steps", "lr_rampup_kimg"), ("ema_halflife_kimg", "ema_rate"))
