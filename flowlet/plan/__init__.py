"""From the graph that a flow describes to a checked, chained and parallel plan."""
