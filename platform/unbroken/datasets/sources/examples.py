"""What `load_images` asks a format's reader for, and what the reader gives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from unbroken.datasets.sources.files import FileOpener
from unbroken.datasets.sources.hold_out import ShardLayout
from unbroken.datasets.sources.splits import Splits


@dataclass(frozen=True)
class ImageOptions:
    """The arguments of `load_images`, once checked. `labels` is False if `captions` is not."""

    size: tuple[int, int] | None
    channels: int | None
    labels: bool | str
    captions: bool | str
    splits: Splits | None
    pixel_range: tuple[float, float] | None

    @property
    def targets(self) -> str | None:
        """What comes with each image, by the name of its argument."""
        return "captions" if self.captions else "labels" if self.labels else None


class Example(NamedTuple):
    name: str  # where the example is stored, for messages
    image: NDArray[Any] | FileOpener  # pixels, or a file such as a PNG
    label: object  # a class or a caption, as the file has it; None if there is none


class ImageSource(NamedTuple):
    """The examples of one split, which can be read from first to last."""

    size: int
    examples: Callable[[], Iterator[Example]]  # each call starts from the first example
    class_names: Sequence[str] = ()  # if the format names its class numbers
    shards: ShardLayout | None = None  # if the same files could also be streamed

    @classmethod
    def chain(cls, sources: Sequence[Self]) -> Self:
        size, class_names = sum(source.size for source in sources), sources[0].class_names
        return cls(size, lambda: (e for source in sources for e in source.examples()), class_names)


def validation_without_targets(root: str, options: ImageOptions) -> str:
    return (
        f"The validation or test split of {root} has no {options.targets}, so training images are "
        f"held out instead. {options.targets}=false would use it."
    )
