"""The dashboard: a page that calls the API, as any client does."""
