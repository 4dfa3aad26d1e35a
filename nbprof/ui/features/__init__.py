"""The features, and what they add up to for one profile. web/features.js lists their scripts."""

from __future__ import annotations

from nbprof.ui import header
from nbprof.ui.feature import Feature, Listing, Mark
from nbprof.ui.features import (
    busy,
    compiled,
    device,
    dry,
    forecast,
    lines,
    pipeline,
    process,
    roofline,
    settings,
    steps,
    throughput,
)
from nbprof.ui.view_model import ViewModel

FEATURES: tuple[Feature, ...] = (
    device.FEATURE,
    steps.FEATURE,
    throughput.FEATURE,
    pipeline.FEATURE,
    compiled.FEATURE,
    forecast.FEATURE,
    dry.FEATURE,
    process.FEATURE,
    lines.FEATURE,
    roofline.FEATURE,
    busy.FEATURE,
    settings.FEATURE,
)


def facts(model: ViewModel) -> list[header.Fact]:
    """The whole header: the leading figures, those of the features, then the circumstances."""
    found = header.facts(model)
    added = [fact for feature in FEATURES for fact in feature.facts(model)]
    facts = [*(fact for fact in found if fact.lead), *added, *(f for f in found if not f.lead)]
    return sorted(facts, key=lambda fact: (not fact.first, not fact.lead))


def marks(model: ViewModel) -> dict[str, list[Mark]]:
    found: dict[str, list[Mark]] = {}
    for feature in FEATURES:
        for path, added in feature.marks(model).items():
            found.setdefault(path, []).extend(added)
    return found


def marked_names(model: ViewModel, view: str) -> list[str]:
    """Each row's name, followed in brackets by its marks in `view`."""
    found = marks(model)
    return [
        name + "".join(f" [{x.text}]" for x in found.get(path, ()) if x.view in (None, view))
        for name, path in zip(model.texts("name"), model.texts("path"), strict=True)
    ]


def listings(model: ViewModel, view: str) -> list[Listing]:
    found = (listing for feature in FEATURES for listing in feature.listings(model, view))
    return [listing for listing in found if listing.rows]
