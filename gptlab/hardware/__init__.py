"""Facts about a device."""
