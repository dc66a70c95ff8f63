"""What trainings say beyond their noise. A run's terminal uses it, so it needs only NumPy."""
