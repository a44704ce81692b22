"""Values, contracts and small tools that every layer shares."""
