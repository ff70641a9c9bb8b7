"""What runs inside an actor: executing requests, grading answers, watching the target."""
