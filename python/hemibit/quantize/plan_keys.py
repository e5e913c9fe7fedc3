"""Which of a plan's keys, each a name or a pattern, applies to each layer of a model."""

from collections.abc import Collection, Mapping

from hemibit.planning.plan import Plan
from hemibit.quantize.patterns import Patterns, check_matches, has_wildcard, matches
from hemibit.quantize.report import SkippedWeight


def keys_of_layers(plan: Plan, names: Collection[str]) -> dict[str, str]:
    """The plan's key for each module that it covers: its own name, or else the last pattern that matches."""
    own = set(names).intersection(plan.layers)
    keys: dict[str, str] = {}
    if any(has_wildcard(key) for key in plan.layers if key not in own):
        for key in plan.layers:
            # An "original" that names a module covers the layers in it, as a pattern to skip does.
            if has_wildcard(key) or key not in plan:
                check_matches(key, names)
                keys |= {name: key for name in names if matches(key, name)}
    return keys | {name: name for name in own}


def check_plan_applies(
    plan: Plan,
    keys: Mapping[str, str],
    chosen: Collection[str],
    skipped: list[SkippedWeight],
    patterns: Patterns,
) -> None:
    """Refuses a plan with a recipe that no layer gets, unless `patterns` are the cause."""
    used = {key for name, key in keys.items() if name in chosen}
    used |= {keys[each.name] for each in skipped if each.name in keys and patterns.objection(each.name)}
    if not (unused := [key for key in plan if key not in used]):
        return
    key = unused[0]
    affected = [each for each in skipped if keys.get(each.name) == key]
    if has_wildcard(key) and key not in keys:
        if not affected and (
            later := [other for name, other in keys.items() if matches(key, name) and other != key]
        ):
            raise ValueError(f"the pattern {key!r} has no effect, because {later[0]!r} overrides it")
        raise converts_nothing(key, affected)
    reason = affected[0].reason if affected else "the model has no such layer"
    if not affected and any(each.name.startswith(f"{key}.") for each in skipped):
        reason += f"; '{key}.*' chooses the layers in it"
    more = f" (nor {len(unused) - 1} more of the layers named)" if len(unused) > 1 else ""
    raise ValueError(f"cannot convert {key!r}: {reason}{more}")


def converts_nothing(pattern: str, matched: list[SkippedWeight]) -> ValueError:
    why = f"; {matched[0].name!r} is left alone: {matched[0].reason}" if matched else ""
    return ValueError(f"the pattern {pattern!r} matches no layer that can be converted{why}")
