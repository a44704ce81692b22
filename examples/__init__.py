"""Programs that show flowlet at work."""
