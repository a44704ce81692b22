"""Sources and sinks. They are built on flowlet's public names alone."""
