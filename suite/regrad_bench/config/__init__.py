"""From flags and grids to the settings of cells. Importing it loads no torch."""
