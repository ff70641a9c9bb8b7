"""Faults: the proxies that inject them and the timeline that drives them."""
