"""CASSINI (Rajasekaran et al., NSDI 2024): the compatibility score, and time shifts from it."""
