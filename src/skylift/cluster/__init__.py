"""Processes: starting them, joining them into one world, and ending them all when one fails."""
