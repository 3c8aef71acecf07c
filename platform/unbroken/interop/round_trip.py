"""Loading what a library has just saved, to see that it holds all that the run has changed."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from unbroken.determinism.digests import digest
from unbroken.errors import InputError
from unbroken.wording import listed

ADVICE = "Give the model a method save_pretrained(self, folder)"
_LIBRARIES = ("transformers.", "diffusers.", "peft.", "huggingface_hub.")
# With one of these, the caller has chosen to save something other than the model.
_CHOICES = ("state_dict", "selected_adapters", "path_initial_model_for_weight_conversion")
_ADAPTER_FILE = "adapter_model.safetensors"

Place = tuple[nn.Module, str]  # a tensor's layer and its name there, whatever is around the layer


def placed_tensors(model: nn.Module) -> Iterator[tuple[str, Place, Tensor]]:
    """The parameters and buffers in its state dict."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    for path, layer in model.named_modules(remove_duplicate=False):
        for name, tensor in (*layer.named_parameters("", False), *layer.named_buffers("", False)):
            if id(tensor) in saved:
                yield f"{path}.{name}".lstrip("."), (layer, name), tensor


@contextlib.contextmanager
def checked_saving(model: nn.Module, changed: set[Place], scratch: Path) -> Iterator[None]:
    """Meanwhile each library's saving is checked, even where a method of the model calls it."""
    unchecked: dict[str, Tensor] = {}  # what no loader can be asked about

    def changed_in(part: nn.Module) -> dict[str, Tensor]:
        return {name: t.detach() for name, place, t in placed_tensors(part) if place in changed}

    def checked(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def save_and_load(part: Any, *args: Any, **kwargs: Any) -> Any:
            result = save(part, *args, **kwargs)
            given = inspect.signature(save).bind(part, *args, **kwargs).arguments
            folder, wanted = Path(given["save_directory"]), changed_in(part)
            if not wanted or any({**kwargs, **given}.get(key) is not None for key in _CHOICES):
                return result
            if save.__name__ == "save_lora_adapter":
                unchecked.update(_outside_adapters(part, wanted))
            elif any(folder.rglob("adapter_config.json")) and hasattr(part, "peft_config"):
                _complete_adapters(part, folder, wanted)
            elif _needs_arguments(type(part)):
                unchecked.update(wanted)
            elif lost := _lost_by_model(part, folder, wanted, given.get("variant")):
                if len({w.dtype for w in part.parameters() if w.is_floating_point()}) > 1:
                    # A model is loaded in one dtype, which would round the wider weights.
                    return save_and_load(part.float(), *args, **kwargs)
                raise _refusal(part, lost)
            return result

        return save_and_load

    with contextlib.ExitStack() as undo:
        for part in model.modules():
            for name in ("save_pretrained", "save_lora_adapter"):
                save = getattr(type(part), name, None)
                if save and save.__module__.startswith(_LIBRARIES) and name not in vars(part):
                    vars(part)[name] = types.MethodType(checked(save), part)
                    undo.callback(vars(part).pop, name)
        yield
    if lost := _not_in_files(unchecked, scratch):
        raise InputError(
            f"The export would lack {listed(lost)}, which the run has changed. {ADVICE} that "
            "writes those to a .safetensors file too, or export one without --layout."
        )


def _needs_arguments(kind: type) -> bool:
    """A subclass of transformers' may take more than a config, which only its user can give."""
    if not hasattr(kind, "config_class"):
        return False
    others = [*inspect.signature(kind).parameters.values()][1:]
    return any(
        p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in others
    )


def _lost_by_model(
    part: Any, folder: Path, wanted: Mapping[str, Tensor], variant: str | None
) -> list[str]:
    options = {"variant": variant} if variant else {}
    try:
        loaded = type(part).from_pretrained(str(folder), **options).state_dict()
    except (RuntimeError, ValueError, OSError, NotImplementedError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise _refusal(part, [f"the model ({cause})"]) from None
    return _differing(wanted, loaded)


def _complete_adapters(part: Any, folder: Path, wanted: Mapping[str, Tensor]) -> None:
    """peft saves only an adapter's own tensors, but loads any other that is in the same file."""
    wanted = {name: tensor.clone() for name, tensor in wanted.items()}
    is_wrapped = hasattr(part, "get_base_model")  # or else transformers has added the adapter
    if is_wrapped:
        homes = {name: folder if name == "default" else folder / name for name in part.peft_config}
    else:
        homes = {part.active_adapters()[0]: folder}
    # These are saved in a form of their own: a prompt without its encoder, or with pruned ranks.
    if any(c.is_prompt_learning or c.peft_type == "ADALORA" for c in part.peft_config.values()):
        wanted = _outside_adapters(part, wanted)

    def lost_after_loading() -> list[str]:
        import peft

        live = part.state_dict()
        for name in wanted:
            live[name].fill_(torch.nan if live[name].is_floating_point() else 0)
        for adapter, home in homes.items():
            if is_wrapped:
                part.load_adapter(str(home), adapter, torch_device="cpu")
            else:
                saved = peft.load_peft_weights(str(home), "cpu")
                peft.set_peft_model_state_dict(part, saved, adapter)
        lost = _differing(wanted, live := part.state_dict())
        for name, tensor in wanted.items():
            live[name].copy_(tensor)
        return lost

    lost = lost_after_loading()
    files = [home / _ADAPTER_FILE for home in homes.values()]
    if lost and is_wrapped and all(file.exists() for file in files):
        more = {name: wanted[name].contiguous() for name in lost}
        for file in files:
            tensors = safetensors.torch.load(file.read_bytes()) | more
            safetensors.torch.save_file(tensors, file, {"format": "pt"})
        lost = lost_after_loading()
    if lost:
        raise _refusal(part, lost)


def _outside_adapters(part: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    adapters = part.peft_config.keys()
    return {name: t for name, t in tensors.items() if adapters.isdisjoint(name.split("."))}


def _differing(wanted: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> list[str]:
    def is_same(ours: Tensor, theirs: Tensor | None) -> bool:
        return theirs is not None and digest(theirs.to(ours.dtype)) == digest(ours)

    return [name for name, tensor in wanted.items() if not is_same(tensor, loaded.get(name))]


def _not_in_files(tensors: Mapping[str, Tensor], scratch: Path) -> list[str]:
    """By their values, since only the user knows the names under which they will be read."""
    files = scratch.rglob("*.safetensors") if tensors else ()
    found = {digest(t) for file in files for t in safetensors.torch.load_file(file).values()}
    return [name for name, tensor in tensors.items() if digest(tensor) not in found]


def _refusal(part: Any, lost: list[str]) -> InputError:
    if hasattr(part, "peft_config") and hasattr(type(part), "save_lora_adapter"):
        advice = f"{ADVICE} that calls save_lora_adapter(folder)"
    elif hasattr(part, "peft_config"):
        advice = "Add the adapter with get_peft_model(), and name other layers in modules_to_save"
    else:
        advice = "Change a model's layers through its config or in a subclass"
    return InputError(
        f"from_pretrained() would not restore {listed(lost)} from what a {type(part).__name__} "
        f"saves. {advice}, or export a .safetensors file without --layout."
    )
