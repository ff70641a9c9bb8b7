"""What is under test, behind one small interface, and the grading of its answers."""
