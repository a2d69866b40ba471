"""diffusers pipelines given by folder or name. Only classes of diffusers and transformers are loaded."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compile_explorer.formats.parsing import read_json

INDEX = "model_index.json"


def pipeline_index(name: str, only_if_cached: bool = False) -> dict[str, Any] | None:
    """What the pipeline is made of; None if `name` is no pipeline."""
    if Path(name).is_dir():
        file = Path(name, INDEX)
        return dict(read_json(file)) if file.is_file() else None
    from transformers.utils import cached_file

    try:
        return dict(read_json(cached_file(name, INDEX, local_files_only=only_if_cached)))
    except OSError:
        return None


def pipeline_skeleton(name: str, index: dict[str, Any]) -> object:
    """An object of the pipeline's class name that holds its modules, built from their configs."""
    holder = type(str(index.get("_class_name", "Pipeline")), (), {})()
    for part, cls in _component_classes(index).items():
        if issubclass(cls, nn.Module):
            kind: Any = cls
            if hasattr(cls, "load_config"):
                module = kind.from_config(config := kind.load_config(name, subfolder=part))
                if quantisation := config.get("quantization_config"):  # from_config may drop it.
                    module.register_to_config(quantization_config=quantisation)
            else:
                module = kind(kind.config_class.from_pretrained(name, subfolder=part))
            setattr(holder, part, module.eval())
    return holder


def load_pipeline(name: str, index: dict[str, Any], dtype: torch.dtype | None, device: torch.device) -> Any:
    from diffusers import DiffusionPipeline

    _component_classes(index)
    return DiffusionPipeline.from_pretrained(name, torch_dtype=dtype).to(device)


def weightless_pipeline(name: str, index: dict[str, Any], dtype: torch.dtype) -> Any:
    """One that can be called: its tokenizers and scheduler are loaded, and its modules are on the meta device."""
    from diffusers import DiffusionPipeline

    with torch.device("meta"):
        modules = {part: nn.Module.to(m, dtype) for part, m in vars(pipeline_skeleton(name, index)).items()}
    return DiffusionPipeline.from_pretrained(name, **modules)


def _component_classes(index: dict[str, Any]) -> dict[str, type]:
    """In the order in which the loaded pipeline holds them, as far as its signature tells."""
    import diffusers

    pipeline = getattr(diffusers, str(index.get("_class_name")), None)
    if pipeline is None:
        raise ValueError(
            f"diffusers {diffusers.__version__} has no pipeline {index.get('_class_name')!r:.80}."
        )
    classes = {}
    for part in inspect.signature(pipeline).parameters:
        match index.get(part):
            case [str(library), str(name)]:
                is_library = library in ("diffusers", "transformers")
                home = import_module(library) if is_library else getattr(diffusers.pipelines, library, None)
                if not isinstance(cls := getattr(home, name, None), type):
                    raise ValueError(
                        f"Its {part} is a {library}.{name}, which neither diffusers nor transformers has."
                    )
                classes[part] = cls
    return classes
