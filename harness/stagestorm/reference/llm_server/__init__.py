"""A simulated OpenAI-style server. Run it with `python -m stagestorm.reference.llm_server`."""
