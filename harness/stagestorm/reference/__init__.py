"""Reference pipelines and the simulated LLM server. Plans name them; nothing imports them."""
