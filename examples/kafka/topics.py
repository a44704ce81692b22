"""Where the example's messages are."""

import os

BROKERS = os.environ.get("KAFKA_BROKERS", "127.0.0.1:9092")
ORDERS = "orders"
REVENUE = "revenue"
REJECTED = "orders-rejected"
