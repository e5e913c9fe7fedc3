"""Finding a model in a folder, in the cache or on the Hugging Face hub. Its code is never run."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Final

from hemibit.checkpoint import files
from hemibit.integrations.transformers.config import read_config, shortened
from hemibit.integrations.transformers.other_files import is_needed

_HUB_TIMEOUT_S: Final = 20


class DownloadError(OSError):
    """A model is neither on the hub, as far as can be seen from here, nor in the local cache."""


class Location:
    """Where the model of this name is to be had. The hub is asked once, as it can take long to fail."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = os.path.expanduser(name)  # noqa: PTH111, since a hub's name is no path
        self.revision = revision
        self._is_local = _is_local(self.name, revision)

    @cached_property
    def config(self) -> Any:
        import huggingface_hub as hub

        name = self.name
        if Path(name).is_dir():
            path = Path(name, files.CONFIG)
        else:
            with loading(name):
                path = Path(
                    hub.hf_hub_download(
                        name, files.CONFIG, revision=self.revision, local_files_only=self._is_local
                    )
                )
        config = read_config(path, name)
        if (weights := getattr(config, "transformers_weights", None)) not in (
            None,
            files.WEIGHTS,
            files.INDEX,
        ):
            raise ValueError(
                f"{name} keeps its weights in {weights!r}; expected {files.WEIGHTS} or its shards"
            )
        return config

    def download(self) -> Path:
        """The model's folder. From the hub come its safetensors weights and the other files it needs."""
        import huggingface_hub as hub

        name = self.name
        if Path(name).is_dir():
            return Path(name)
        if self._is_local:
            folder = Path(str(hub.try_to_load_from_cache(name, files.CONFIG, revision=self.revision))).parent
            if not any((folder / weights).exists() for weights in (files.WEIGHTS, files.INDEX)):
                raise DownloadError(
                    f"{name} cannot be downloaded, and its safetensors weights are not cached"
                )
            _check_cached(name, folder)
            return folder
        with loading(name):
            listed = hub.list_repo_files(name, revision=self.revision)
            others = [file for file in listed if is_needed(PurePosixPath(file))]
            weights = files.WEIGHTS if files.WEIGHTS in listed else files.INDEX
            if weights not in listed:
                raise ValueError("it has no safetensors weights, and hemibit does not open pickles")
            folder = Path(
                hub.snapshot_download(
                    name, revision=self.revision, allow_patterns=[*map(glob.escape, others), weights]
                )
            )
            if weights == files.INDEX:
                shards = set(files.read_index(folder / weights).values())
                hub.snapshot_download(name, revision=folder.name, allow_patterns=list(shards))
            return folder


def _check_cached(name: str, folder: Path) -> None:
    """Refuses a model in the hub's cache of which only the weights have been fetched."""
    if not any(any(folder.glob(pattern)) for pattern in ("*token*", "*processor*", "vocab*")):
        raise DownloadError(
            f"{name} is only half downloaded: the cache has its weights, but no tokenizer or processor"
        )


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Damaged files raise errors of many kinds, in several libraries; all become one short line."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} needs code of its own, which hemibit does not run") from error
        kind = DownloadError if isinstance(error, OSError) and not Path(name).is_dir() else ValueError
        raise kind(f"cannot load {name}: {_first_line(error)}") from error


def _is_local(name: str, revision: str | None) -> bool:
    """Whether the model must be read without the network. Raises if it cannot be had at all."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    path = Path(name)
    if name and path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{name} is not a model's folder: it has no config.json")
        if revision is not None:
            raise ValueError(f"{name} is a folder, and only a model on the hub has revisions")
        return True
    try:
        url = hub.hf_hub_url(name, "config.json", revision=revision)
    except errors.HFValidationError:
        url = None
    if url is None or path.exists():
        raise FileNotFoundError(
            f"{name!r} is neither a model's folder nor a name such as openai-community/gpt2"
        )
    # One request with no retries: without a network, transformers takes minutes to give up.
    try:
        hub.get_hf_file_metadata(url, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, _HUB_TIMEOUT_S))
    except Exception as error:  # the HTTP client's errors have no stable base class
        if isinstance(hub.try_to_load_from_cache(name, "config.json", revision=revision), str):
            return True
        if isinstance(error, errors.GatedRepoError):
            reason = (
                f"it is gated; accept its terms at {constants.ENDPOINT}/{name}, "
                "then run hf auth login or set HF_TOKEN"
            )
        elif isinstance(error, errors.RevisionNotFoundError):
            reason = f"it has no revision {revision!r}"
        elif isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            what = "model" if revision is None else "model or revision"
            reason = f"the hub has no such {what}, or it needs a login (hf auth login)"
        else:
            reason = f"the hub cannot be reached ({_first_line(error)})"
        raise DownloadError(f"{name} is not a folder here and cannot be downloaded: {reason}") from error
    return False


def _first_line(error: Exception) -> str:
    return shortened(str(error).strip().partition("\n")[0] or type(error).__name__)
