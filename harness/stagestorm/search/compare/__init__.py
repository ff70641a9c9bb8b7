"""Says whether one set of saved runs is worse than another."""
