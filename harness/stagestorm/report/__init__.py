"""Shows a run: on a terminal, as Markdown, JUnit and HTML, and as Prometheus metrics."""
