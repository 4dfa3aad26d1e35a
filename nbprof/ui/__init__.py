"""Views of a profile: text, static HTML, the explorer and charts."""
