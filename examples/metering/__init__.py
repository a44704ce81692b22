"""A metering and billing service: usage counts once, a quota answers, and invoices are written once."""
