"""Streamed answers, from any kind of target: bytes to events, events to text."""
