"""A target with a flaw: it takes a reply that it cannot parse for one that found nothing."""

import json
import os
from urllib.request import urlopen


def answer(question: str) -> str:
    with urlopen(f"{os.environ['FAQ_URL']}/faq.json", timeout=2) as reply:
        try:
            faq = json.load(reply)
        except ValueError:
            faq = {}
    return faq.get(question, "We do not offer that.")
