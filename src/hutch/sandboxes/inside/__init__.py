"""Scripts that run in sandboxes. They are sent as text, so they import nothing of Hutch's."""
