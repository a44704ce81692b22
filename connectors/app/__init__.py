"""Connectors for the program that embeds a job."""
