"""The first stage: watch one rank from inside its process, and append what it does to its file."""
