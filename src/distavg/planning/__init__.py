"""From inputs and options to tasks: values in, values out. No weights are read here."""
