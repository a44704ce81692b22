"""A FastAPI service that counts clicks, with no broker and no database."""
