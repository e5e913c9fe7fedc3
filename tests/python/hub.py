"""Real models, for the tests marked `hub`."""

import functools
import os

import pytest

from hemibit.compare import sources

GPT2 = "openai-community/gpt2"


@functools.cache
def download_error(name):
    """Why the hub does not serve a model, or None. Without GPT-2 a test is skipped, and in CI it fails."""
    try:
        sources.download(name)
    except sources.DownloadError as error:
        if name == GPT2:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        return str(error)
    return None
