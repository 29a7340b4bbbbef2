"""E2B's protocol, translated onto Hutch's services."""
