"""Running a plan on the nodes of a Ray cluster. docs/cluster.md has the picture."""
