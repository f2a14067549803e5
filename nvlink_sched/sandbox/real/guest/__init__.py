"""The recipe of the image `sandbox`. Its Python runs in guests."""
