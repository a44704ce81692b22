"""A real service: events with ids, four tables and a top ten, on flowlet and on PostgreSQL."""
