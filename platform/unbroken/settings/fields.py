"""How settings and recipe options are declared."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict

T = TypeVar("T")

_FREE = "free to change on resume"

Free = Annotated[T, _FREE]
"""`Free[float]` declares an option that never touches training, so a resume may change it."""


class Options(BaseModel):
    """A recipe's own typed options, declared as the fields of a pydantic model."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        protected_namespaces=(),
    )


def is_free(owner: type[Options], key: str) -> bool:
    metadata: list[Any] = owner.model_fields[key].metadata
    return _FREE in metadata
