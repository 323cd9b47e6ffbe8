"""The HTML page: what it holds, and its script and style."""
