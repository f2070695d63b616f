"""Carries out the runs that experiments ask for: here, in child processes or on a Dask cluster."""
