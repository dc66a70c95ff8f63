"""`capture`: every layer's gradients by name and by call."""
