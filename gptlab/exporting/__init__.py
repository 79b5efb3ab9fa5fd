"""A run as files that other tools load."""
