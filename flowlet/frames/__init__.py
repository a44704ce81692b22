"""What steps do with Polars. Each module imports it, so each is itself imported only where it is needed."""
