"""Searches documents in this process, for when the vector database cannot be reached."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from stagestorm.reference.text import keywords


class KeywordIndex:
    def __init__(self, documents: Sequence[str]) -> None:
        self._documents_with: dict[str, list[str]] = defaultdict(list)
        for document in documents:
            for word in keywords(document):
                self._documents_with[word].append(document)

    def search(self, question: str, count: int) -> list[str]:
        """Up to `count` documents, those that share most keywords with the question first."""
        shared: Counter[str] = Counter()
        for word in sorted(keywords(question)):  # Sorted, so that ties always fall the same way.
            shared.update(self._documents_with.get(word, ()))
        return [document for document, _ in shared.most_common(count)]
