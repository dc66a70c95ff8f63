"""Published claims, each with the grid that tests it and the criterion that judges it."""
