"""Jobs as graphs of tasks, and their messages on queue pairs."""
