"""Durable records: schema, migrations and queries."""
