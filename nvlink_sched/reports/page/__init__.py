"""The fleet as one self-contained HTML page."""
