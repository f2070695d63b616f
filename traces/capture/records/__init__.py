"""What the stages of capture hand to each other."""
