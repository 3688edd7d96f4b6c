"""One file per family of checks. A check makes one promise about one input, and returns data."""
