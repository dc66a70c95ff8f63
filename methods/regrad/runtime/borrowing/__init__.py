"""A layer's rules, for a parent that reads the weight and never calls the layer."""
