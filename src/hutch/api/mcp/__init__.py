"""Hutch's services as MCP tools."""
