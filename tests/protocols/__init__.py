"""The checkpoint protocols as plain state machines. Nothing here has an event loop."""
