"""A small collection of unlike tables, and batches for it."""

import torch
import torch.nn.functional as F
from torch import nn

import hemibit as hb

RECIPES = {"users": "int8-rows", "items": "int4-rows", "tags": "int2-rows", "ads": "int4-rows"}
FEATURES = ["users", "items", "tags", "items", "ads"]


def float_collection(modes=("sum", "mean", "sum", "mean")):
    bags = {
        "users": nn.EmbeddingBag(50, 3, mode=modes[0]),
        "items": nn.EmbeddingBag(301, 136, mode=modes[1], padding_idx=7),
        "tags": nn.EmbeddingBag(9, 20, mode=modes[2], include_last_offset=True),
        "ads": nn.EmbeddingBag(40, 64, mode=modes[3]),
    }
    return hb.EmbeddingBagCollection(bags, FEATURES)


def collection(modes=("sum", "mean", "sum", "mean")):
    tables = float_collection(modes)
    hb.quantize_(tables, RECIPES)
    return tables


def batch_for(tables, bags=6, longest=9, device="cpu", dtype=torch.int64):
    """Indices and offsets. Some bags are empty."""
    lengths = torch.randint(longest + 1, (len(tables.feature_tables), bags))
    rows = [tables[name].num_embeddings for name in tables.feature_tables]
    indices = torch.cat([torch.randint(n, (int(own.sum()),)) for n, own in zip(rows, lengths, strict=True)])
    return indices.to(device, dtype), F.pad(lengths.flatten().cumsum(0), (1, 0)).to(device, dtype)


def bag_by_bag(tables, indices, offsets, weights=None):
    """What each feature's own module gives."""
    bags, ends, pooled = (len(offsets) - 1) // len(tables.feature_tables), offsets.tolist(), []
    for feature, name in enumerate(tables.feature_tables):
        first, bag = feature * bags, tables[name]
        part = slice(ends[first], ends[first + bags])
        starts = offsets[first : first + bags + bag.include_last_offset] - part.start
        pooled.append(bag(indices[part], starts, None if weights is None else weights[part]))
    return torch.cat(pooled, 1)
