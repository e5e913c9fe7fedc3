"""The key of vLLM's compile cache covers the model's config, but neither a plan's file nor the weights."""

import hashlib
import json
from typing import Any


def add_to_cache_key(hf_config: Any, facts: object) -> None:
    identity = json.dumps(
        [getattr(hf_config, "hemibit_fingerprint", None), facts]
    )  # unsorted, as order counts
    hf_config.hemibit_fingerprint = hashlib.sha256(identity.encode()).hexdigest()
