"""LoRAs. Each stands for an update, scale · up · down, and it is the updates that are averaged.

`layers.py` finds them. `combining.py` plans one adapter from several, and `merging.py` a merged model.
"""
