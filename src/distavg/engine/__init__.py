"""Fill: read the sources, sum them, and hand the results to the sinks. It knows no format or method."""
