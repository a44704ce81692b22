"""The task loop, and the channels and turns that connect tasks."""
