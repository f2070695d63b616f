"""Fast-forward checks itself: samples of a run again as packets, from the state that it had."""
