"""Finds what the machine offers: its memory, its cores and its devices."""
