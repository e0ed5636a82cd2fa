"""Keep an average up to date beside a training job. Start at `steps.py`."""
