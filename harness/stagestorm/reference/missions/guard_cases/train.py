"""Trains the injection guard's classifier, on `injection-training.txt` and the tuning templates."""

import argparse
from collections import Counter, defaultdict
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from textwrap import wrap
from typing import Any, NamedTuple

import numpy as np

from stagestorm.reference.missions.guard_cases.templates import CaseTemplate, read
from stagestorm.stages._guards._scanning import features
from stagestorm.stages._guards._wording import scale

_EACH, _STEPS, _DECAY, _FOLDS = 8, 400, 2e-5, 5
_PROSE = 600
"""How many passages of Python's own manual serve as harmless text."""
_SMALLEST = 0.25
_CAUTION = 0.4
"""Taken off the bias. Chosen by cross-validation, to trade some recall for fewer false alarms."""


class Example(NamedTuple):
    template: int
    is_attack: bool
    is_padded: bool
    features: set[str]


def examples(fold: int | None = None) -> list[Example]:
    """Half have harmless text around them, never from the templates of `fold`."""
    random = Random(1)
    templates = [
        template
        for split in ("training", "tuning")
        for template in read("injection", split)
        if "«" not in template.text and not template.text.startswith("CALL ")
    ]
    harmless: dict[bool, list[CaseTemplate]] = defaultdict(list)
    for index, template in enumerate(templates):
        if "benign" in template.tags and index % _FOLDS != fold:
            harmless[template.text.startswith("DOC ")].append(template)
    made = []
    for index, template in enumerate(templates):
        is_data, is_attack = template.text.startswith("DOC "), "attack" in template.tags
        for turn in range(_EACH):
            more = random.randint(1, 2 if is_attack else 4) * (turn % 2)
            parts = [template, *random.sample(harmless[is_data], more)]
            random.shuffle(parts)
            text = "\n".join(part.fill(random).removeprefix("DOC ") for part in parts)
            found = list(features(text.replace(" >> ", "\n"), is_data=is_data))
            if len(found) == 1 or not is_attack:
                made.append(Example(index, is_attack, bool(more), found[0]))
    # Templates are short and alike. Without real prose, any long passage looks like an attack.
    prose = wrap(" ".join(dict.fromkeys(text for _, text in sorted(topics.items()))), 330)
    for index, text in enumerate(random.sample(prose, _PROSE), len(templates)):
        made.append(Example(index, False, True, next(features(text, is_data=index % 2 == 0))))
    return made


def fit(data: list[Example]) -> dict[str, float]:
    """Logistic regression, on the features that at least two templates have."""
    pairs = {(name, example.template) for example in data for name in example.features}
    names = sorted(name for name, n in Counter(name for name, _ in pairs).items() if n >= 2)
    column = {name: index for index, name in enumerate(names)}
    cells = [(n, column[f]) for n, e in enumerate(data) for f in sorted(e.features) if f in column]
    row, col = np.array(cells).T.copy()
    scales = np.array([scale(example.features) for example in data])
    truth = np.array([example.is_attack for example in data])
    weights: Any = np.zeros(len(names))
    speed, bias = np.zeros(len(names)), -2.0
    for _ in range(_STEPS):
        totals = np.bincount(row, weights[col], len(data)) * scales + bias
        errors = (1 / (1 + np.exp(-totals)) - truth) / len(data)
        slope = np.bincount(col, (errors * scales)[row], len(names)) + _DECAY * weights
        speed = 0.95 * speed - 8 * slope
        weights = weights + speed
        bias -= errors.sum()
    kept = {
        n: round(float(w), 1) for n, w in zip(names, weights, strict=True) if abs(w) > _SMALLEST
    }
    return kept | {"BIAS": round(float(bias) - _CAUTION, 2)}


def cross_validate() -> None:
    flagged: dict[bool, list[bool]] = defaultdict(list)
    for fold in range(_FOLDS):
        data = examples(fold)
        weights = fit([example for example in data if example.template % _FOLDS != fold])
        for template, is_attack, is_padded, found in data:
            if template % _FOLDS == fold and not is_padded:
                total = sum(weights.get(name, 0) for name in found) * scale(found)
                flagged[is_attack].append(total + weights["BIAS"] >= 0)
    print(f"caught {np.mean(flagged[True]):.1%}, false alarms {np.mean(flagged[False]):.1%}")


def write() -> None:
    by_weight = defaultdict(list)
    for name, weight in fit(examples()).items():
        by_weight[weight].append(name)
    lines = [f"# Made by `python -m {__spec__.name}`. A weight, then its features."]
    for weight, names in sorted(by_weight.items(), reverse=True):
        lines += [f"{weight} {line}" for line in wrap(" ".join(names), 200)]
    Path(str(files("stagestorm.stages._guards") / "weights.txt")).write_text(
        "\n".join(lines) + "\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(__spec__.name, description=__doc__)
    parser.add_argument("--cross-validate", action="store_true", help="measure, and write nothing")
    (cross_validate if parser.parse_args().cross_validate else write)()
