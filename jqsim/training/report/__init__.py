"""What a run found, as a summary for the terminal and as an HTML page."""
