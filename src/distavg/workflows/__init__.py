"""Jobs other than one average into files. Each is made of the steps in `run.py`."""
