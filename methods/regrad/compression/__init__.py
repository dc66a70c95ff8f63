"""Store what backward saves in less memory."""
