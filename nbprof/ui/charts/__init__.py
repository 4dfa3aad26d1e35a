"""Charts as the plain dictionaries that plotly takes."""
