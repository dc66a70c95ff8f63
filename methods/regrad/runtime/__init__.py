"""`apply`, the handle, and the way from a layer's call to its rules."""
