"""The classes that describe a flow. They only build a graph."""
