"""The report: one HTML file. Python gathers the data, and the scripts in page/ draw it."""
