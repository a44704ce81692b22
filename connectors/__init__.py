"""Sources and sinks. They are built on flowlet's public names, but for its argument checks and pauses."""
