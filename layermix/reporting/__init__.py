"""Showing findings: as files, as a page, in the terminal and on W&B."""
