"""One flow on several processes, or on a Ray cluster."""
