"""Which of its two pipelines a mission builds."""


def is_fragile(variant: str) -> bool:
    if variant not in ("hardened", "fragile"):
        raise ValueError(f"`variant` must be hardened or fragile, got {variant!r}.")
    return variant == "fragile"
