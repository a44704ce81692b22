"""A Kafka worker, and a producer to feed it."""
