"""Links and switches, with a queue for each port and traffic class."""
