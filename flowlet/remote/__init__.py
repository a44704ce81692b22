"""A store's copy in object storage, which outlives the machine. Only this package knows obstore."""
