"""What the commands simulate: each experiment is put together from `stages`, on one `runner`."""
