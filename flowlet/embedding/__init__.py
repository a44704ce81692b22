"""The connectors that the program around a job calls. Users import them from `flowlet.connectors.app`."""
