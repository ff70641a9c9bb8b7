"""A generated support-desk corpus in which each question has one known right answer."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Fact:
    document: str
    question: str
    answer: str
    """The words of the document that a right answer must contain."""
    route: str


@dataclass(frozen=True)
class _Topic:
    route: str
    question: str
    document: str
    answer: str
    numbers: range


_PRODUCTS = [
    f"{brand} {item}"
    for brand in ("Aurora", "Birch", "Cobalt", "Dune", "Ember", "Fjord")
    for item in ("lamp", "speaker", "camera", "scooter", "tablet")
]
_TOPICS = [
    _Topic(
        "billing",
        "What is the price of the {product}?",
        "The price of the {product} is {answer}.",
        "{} euros",
        range(110, 900),
    ),
    _Topic(
        "billing",
        "How big is the student discount on the {product}?",
        "The student discount on the {product} is {answer}.",
        "{} percent",
        range(11, 30),
    ),
    _Topic(
        "billing",
        "What is the monthly insurance fee for the {product}?",
        "The monthly insurance fee for the {product} is {answer}.",
        "{} euros",
        range(11, 20),
    ),
    _Topic(
        "shipping",
        "How long does delivery of the {product} take?",
        "Delivery of the {product} takes {answer}.",
        "{} working days",
        range(2, 10),
    ),
    _Topic(
        "shipping",
        "Which warehouse ships the {product}?",
        "The {product} ships from {answer}.",
        "warehouse {}",
        range(11, 60),
    ),
    _Topic(
        "returns",
        "How long is the warranty on the {product}?",
        "The warranty on the {product} lasts {answer}.",
        "{} months",
        range(12, 61, 6),
    ),
    _Topic(
        "returns",
        "When will the refund for my {product} arrive?",
        "A refund for the {product} arrives within {answer}.",
        "{} days",
        range(11, 29),
    ),
    _Topic(
        "technical",
        "How long does the {product} battery run?",
        "The {product} battery runs for {answer}.",
        "{} hours",
        range(11, 48),
    ),
    _Topic(
        "technical",
        "How do I reset the {product}?",
        "To reset the {product}, hold its power button for {answer}.",
        "{} seconds",
        range(11, 30),
    ),
    _Topic(
        "technical",
        "What is the latest firmware for the {product}?",
        "The latest firmware for the {product} is {answer}.",
        "build {}",
        range(1000, 9999),
    ),
]


def _fact(product: str, topic: _Topic) -> Fact:
    question = topic.question.format(product=product)
    # Seeded by the question, so that adding a product or a topic changes no other answer.
    answer = topic.answer.format(random.Random(question).choice(topic.numbers))
    document = topic.document.format(product=product, answer=answer)
    return Fact(document, question, answer, topic.route)


FACTS = tuple(_fact(product, topic) for product in _PRODUCTS for topic in _TOPICS)
