"""The files beside a model's weights: which of them a converted folder takes over, and which it drops."""

import json
import os
import re
from pathlib import Path, PurePath
from typing import Final

from hemibit.checkpoint import files, foreign

_WEIGHT_SUFFIXES: Final = r"safetensors|bin|pt|pth|ckpt|pkl|npz|h5|msgpack|ot"
_OTHER_COPY: Final = re.compile(
    rf"((pytorch_|tf_|flax_|rust_)?model|consolidated)\b.*\.({_WEIGHT_SUFFIXES}|index\.json|index\.\w+\.json)"
    r"|(optimizer|scheduler|scaler|rng_state\w*)\.(pt|pth|bin)|training_args\.bin"
)
"""At the top of a folder: the same weights for another framework or dtype, or a training run's state."""
_EXPORTS: Final = (".onnx", ".onnx_data", ".tflite", ".gguf", ".nemo", ".mlmodel")
_OTHER_FOLDERS: Final = re.compile(r"original|onnx|openvino|coreml|metal|runs|checkpoint-\d+|global_step\d+")
_UNFINISHED: Final = (".incomplete", ".part", ".crdownload", ".aria2")
_LFS_POINTER: Final = b"version https://git-lfs"


def is_needed(path: PurePath) -> bool:
    """Whether the model may need this file, by its path in the folder. Its own weights do not count."""
    if any(part.startswith(".") for part in path.parts) or path.suffix in _EXPORTS:
        return False
    top = path.parts[0]
    return not (_OTHER_FOLDERS if len(path.parts) > 1 else _OTHER_COPY).fullmatch(top)


def sort_files(source: Path, weights: set[Path]) -> tuple[list[Path], list[Path]]:
    """The files to copy and those to drop, relative to `source`. Refuses a folder that is half downloaded."""
    own = {
        source / files.CONFIG,
        source / files.INDEX,
        *weights,
        *(source / name for name in foreign.SIDE_FILES),
    }
    model_type = _model_type(source)
    copied: list[Path] = []
    dropped: list[Path] = []
    for parent, folders, names in os.walk(source):
        here = Path(parent)
        for name in sorted(folders):
            # A link may lead anywhere. A folder with a model of the same type is another copy of it.
            if name == ".git" or (here / name).is_symlink() or _model_type(here / name) == model_type:
                folders.remove(name)
                dropped.append((here / name).relative_to(source))
        for path in (here / name for name in sorted(names) if here / name not in own):
            relative = path.relative_to(source)
            if path.suffix in _UNFINISHED:
                raise ValueError(f"{source} is only half downloaded: it holds {relative}")
            if is_needed(relative):
                _check_whole(path)
            (copied if is_needed(relative) else dropped).append(relative)
    return copied, [path for path in dropped if not path.parts[0].startswith(".")]


def _model_type(folder: Path) -> object:
    try:
        return json.loads((folder / files.CONFIG).read_bytes())["model_type"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _check_whole(path: Path) -> None:
    if not path.is_file():
        raise ValueError(
            f"cannot copy {path}: it is {'not a file' if path.exists() else 'a link to nothing'}"
        )
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer and not the file itself; run git lfs pull")
